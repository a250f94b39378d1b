@0xb6e1f4a85c39d072;
# The RPC interface of fcvm-pool. This file is its whole specification.
#
# Connect to the Unix socket pool.sock in the daemon's home, and speak two-party Cap'n Proto RPC.
# The bootstrap interface is Pool. Only the user who runs the daemon is served.
#
# Calls can be pipelined: send Pool.fork, and Fork.run on its promised `fork`, and the command's
# result arrives after one round trip. Dropping the Fork then releases it.
#
# An error is an exception whose description contains "[code] message"; RPC libraries put their own
# words in front. The code is stable, and the message is for people. A method's comment names the
# codes peculiar to it. A call on a fork that has ended fails with the reason: fork_released,
# guest_panicked, guest_powered_off, guest_out_of_memory, guest_misbehaved, guest_unresponsive,
# snapshot_damaged or vmm_failed.
#
# A message may be up to 32 MiB.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm::rpc");

interface Pool {
  fork @0 (templateName :Text, options :ForkOptions) -> (fork :Fork, id :Text, hit :Bool);
  # Returns a fresh VM that is ready for commands. `hit` says whether it was a parked spare.
  # The template "base" is built on first use.
  #
  # Fails with template_not_found, name_taken, or pool_full (of type OVERLOADED; back off).

  find @1 (fork :Text) -> (fork :Fork);
  # By id, name, or the start of an id. Dropping this capability releases nothing.
  # Fails with fork_not_found.

  list @2 () -> (forks :List(ForkInfo));
  # Oldest first. Spares are not listed.

  releaseAll @3 (labels :List(Label)) -> (ids :List(Text));
  # Releases every fork that has all of these labels, and returns when they are gone.

  templates @4 () -> (templates :List(TemplateInfo));

  build @5 (name :Text, recipe :Recipe, progress :Progress) -> ();
  # Makes or replaces a template. New forks get the result, and running ones keep theirs. If it
  # fails, with build_failed or a guest's error, the previous version still serves.

  warm @6 (templateName :Text, minSpares :UInt32, maxSpares :UInt32, progress :Progress) -> ();
  # Loads the template's memory and returns when `minSpares` are parked. From then on, the number
  # kept follows demand between the two; a smaller `maxSpares` means the same as `minSpares`.
  # Fails with pool_full if they do not fit.

  stats @7 () -> (stats :Stats);

  stop @8 () -> ();
  # Releases every fork, returns, and ends the daemon.
}

interface Runner {
  # Runs commands in one VM, up to 256 at once.

  exec @0 (command :Command, output :Output, hasStdin :Bool) -> (process :Process, stdin :Input);
  # Starts a command and streams its output to `output`, which may be null to discard it. Without
  # `hasStdin`, it reads /dev/null and `stdin` is null.
  #
  # Dropping `process` before the exit kills the command's process group.

  run @1 (command :Command, stdin :Data) -> (exit :Exit, stdout :Data, stderr :Data);
  # The same in one call, for small input and output. Past 16 MiB of output, it kills the command
  # and fails with limit_exceeded.
}

interface Fork extends(Runner) {
  # One VM, used by one caller and then destroyed.
  #
  # A fork's lease starts attached: dropping the capability that Pool.fork returned, or its
  # connection, releases the fork. A detached lease ends only by `release` or by its time limit.

  release @0 () -> ();
  # Returns when the VM is gone.

  renew @1 (ttlMs :UInt64) -> ();
  # Detaches the lease, and has it end this long from now. 0 means never.

  inspect @2 () -> (info :ForkInfo);
}

interface Process {
  wait @0 () -> (exit :Exit);
  # Returns when the command's own process has ended; what it started in the background lives on.
  # The reply may overtake the last of the output, which is complete at Output.done.

  signal @1 (number :UInt8) -> ();
  # Sends a Linux signal to the command's process group.
}

interface Output {
  # Implemented by the caller. Slow replies slow the command down; an error kills it.

  write @0 (stream :Stream, bytes :Data) -> stream;
  done @1 ();

  enum Stream {
    stdout @0;
    stderr @1;
  }
}

interface Input {
  write @0 (bytes :Data) -> stream;
  # Waits while the command is not reading. What comes after its exit is dropped.

  done @1 ();
  # The command reads end-of-file.
}

interface Progress {
  # Implemented by the caller, and always optional.
  report @0 (line :Text);
}

struct ForkOptions {
  name @0 :Text;  # Unique among live forks, and accepted wherever an id is.
  labels @1 :List(Label);

  detach @2 :Bool;
  ttlMs @3 :UInt64;  # The fork is released this long after it is handed out. 0 means never.

  waitMs @4 :UInt64 = 60000;
  # How long to queue while the host is full. Callers are served in order.

  progress @5 :Progress;  # Hears of any build that this call waits for.
}

struct Label {
  key @0 :Text;
  value @1 :Text;
}

struct Command {
  argv @0 :List(Text);  # Found along the command's PATH. No shell is involved.
  env @1 :List(Text);  # NAME=VALUE. PATH, HOME and HOSTNAME have defaults.
  workdir @2 :Text;  # By default, "/".
  user @3 :Text;  # USER[:GROUP], by name or number. By default, root.
  timeoutMs @4 :UInt64;  # After this long, its process group is killed. 0 means never.
}

struct Exit {
  status @0 :UInt8;
  # As a shell reports it: the command's own, 128+N for signal N, 124 if it timed out, 126 if it
  # could not be run and 127 if it was not found.

  signal @1 :UInt8;  # If not 0, what killed it.
  timedOut @2 :Bool;
  outOfMemory @3 :Bool;  # The guest's kernel killed it, or the child that it waited for.
  message @4 :Text;  # One printable line, when the status alone does not say what happened.
}

struct Recipe {
  image @0 :Text;
  # "rootfs:" and the absolute path of a folder or tar file on the daemon's host; or "builtin:base".
  # If empty, the template is built again as it was, but for what else is given.

  # 0 means the default.
  cpus @1 :UInt32;  # 1
  memoryBytes @2 :UInt64;  # 512 MiB
  diskBytes @3 :UInt64;  # 8 GiB

  warmup @4 :Text;
  # A shell command to run before the snapshot. The files that it reads are then in the memory
  # that forks share. The build fails if it does.
}

struct ForkInfo {
  id @0 :Text;  # Also the guest's hostname.
  name @1 :Text;
  templateName @2 :Text;
  labels @3 :List(Label);
  failure @4 :Text;  # Empty while it runs; afterwards why it ended, as "message (code)".
  vmmPid @5 :UInt32;
  supervisorPid @6 :UInt32;
  ageMs @7 :UInt64;
  detached @8 :Bool;
  expiresInMs @9 :UInt64;  # 0 means never.
  hit @10 :Bool;
  lazy @11 :Bool;  # It started before its snapshot was loaded, and shares no memory.
}

struct TemplateInfo {
  name @0 :Text;
  state @1 :State;
  recipe @2 :Recipe;
  snapshot @3 :Text;
  dataBytes @4 :UInt64;  # The snapshot's non-zero memory. Known unless it is cold.
  residentBytes @5 :UInt64;  # The RAM that its shared memory occupies.
  parkedSpares @6 :UInt32;
  minSpares @7 :UInt32;
  maxSpares @8 :UInt32;
  failure @9 :Text;

  enum State {
    unbuilt @0;
    building @1;
    cold @2;  # Only on disk.
    loading @3;
    warm @4;
    failed @5;
  }
}

struct Stats {
  daemonPid @0 :UInt32;
  vmm @1 :Text;  # "firecracker", "qemu-kvm", "qemu-tcg", or empty if none works.
  jailed @2 :Bool;
  pager @3 :Bool;
  cgroups @4 :Bool;

  forks @5 :UInt32;
  parkedSpares @6 :UInt32;
  queued @7 :UInt32;
  budgetBytes @8 :UInt64;
  reservedBytes @9 :UInt64;

  # Since the daemon started.
  hits @10 :UInt64;
  misses @11 :UInt64;
  pageFaults @12 :UInt64;
  zeroPages @13 :UInt64;
  copiedPages @14 :UInt64;
  premappedPages @15 :UInt64;

  # The daemon's own heap.
  heapAllocatedBytes @16 :UInt64;
  heapResidentBytes @17 :UInt64;
}
