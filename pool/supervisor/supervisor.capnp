@0x9d42c8e07fb5a613;
# Between the daemon and the supervisor of one fork.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm");

using Api = import "/api/pool.capnp";

struct Assignment {
  # What a supervisor reads from stdin.

  host @0 :import "/snapshotter/vmm/host.capnp".Host;
  snapshot @1 :Text;  # Its folder.
  scratch @2 :Text;
  cgroup @3 :Text;
  hostname @4 :Text;
  patienceSeconds @5 :UInt32;

  lazy @6 :Bool;
  # The shared memory is not ready, so serve pages from the snapshot's files.

  # The descriptors that it inherits.
  const socketFd :Int32 = 3;
  const memoryFd :Int32 = 4;
  const pageMapFd :Int32 = 5;
  const countersFd :Int32 = 6;
}

interface Supervisor extends(Api.Runner) {
  # The VM dies with this connection.

  identify @0 () -> (vmmPid :UInt32);
  whenReady @1 ();  # Commands may be sent once this has returned.
  whenEnded @2 ();  # Fails, with the cause, when the VM does.

  park @3 ();
  activate @4 ();  # Undoes `park`, and sets the guest's clock.

  end @5 (code :Text, message :Text);
  # Fails running commands with this error, and returns when the VMM is gone.
}
