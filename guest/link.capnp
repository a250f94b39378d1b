@0xe4a91f6c3b2d8057;
# The control messages of the link between a host and the agent in its guest; frame.h carries them.
# Snapshots hold old agents, so this is a stored format: it only grows, and an agent ignores a
# message that it does not know.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm::link");

struct ToGuest {
  union {
    hello @0 :Hello;  # The first message on every stream. Answered by `ready`.
    setClock @1 :Int64;  # Nanoseconds since 1970.

    quiesce @2 :Void;
    # The host's last frame before a snapshot. The agent flushes its disks and its frames, answers
    # `quiesced`, and writes nothing until the next `hello`, so no snapshot cuts a frame in two.

    # The rest concern the command on the frame's channel.
    spawn @3 :Spawn;  # Answered, in the end, by `exited`.
    signal @4 :UInt8;  # For its process group.
    closeStdin @5 :Void;
    credit @6 :UInt32;  # The host has passed on this much output.
    abandon @7 :Void;  # Nobody listens any more: say nothing further of it.
  }
}

struct ToHost {
  union {
    ready @0 :Void;
    quiesced @1 :Void;

    exited @2 :Exit;  # Follows all of the command's output, and closes its channel.
    credit @3 :UInt32;  # The command has taken this much input.
  }
}

struct Hello {
  session @0 :UInt64;
  # The same id as before resumes the session, and the fields below are ignored. A new one tells
  # the agent that it is in a clone: it lets running commands go on unwatched, and takes this
  # identity.

  entropy @1 :Data;
  hostname @2 :Text;
  machineId @3 :Text;
  bootId @4 :Text;
  clock @5 :Int64;
}

struct Spawn {
  argv @0 :List(Data);
  env @1 :List(Data);  # NAME=VALUE. PATH, HOME and HOSTNAME have defaults.
  workdir @2 :Data;
  user @3 :Text;  # USER[:GROUP], by name or number.
  hasStdin @4 :Bool;
}

struct Exit {
  status @0 :UInt8;
  signal @1 :UInt8;  # If not 0, what killed it.
  outOfMemory @2 :Bool;

  startError @3 :Text;
  # Why it never ran. The status is then 127 if it was not found, and otherwise 126.
}
