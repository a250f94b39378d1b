@0xd1b7c52a9e4f6031;
# The index of a chunk file. A stored format: it only grows.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm::stored");

struct Run {
  # Consecutive 4 KiB pages.
  first @0 :UInt32;
  count @1 :UInt32;
}

struct Chunk {
  # Up to 32 non-zero pages, as one LZ4 block.
  offset @0 :UInt64;
  storedBytes @1 :UInt32;
  checksum @2 :UInt64;  # XXH3 of the stored bytes. Check it before decompressing.
  runs @3 :List(Run);   # Where its pages belong, in the order that they are stored.
}

struct Layer {
  # A root, in which pages that no chunk holds are zero, or a delta, in which they are the root's.

  pages @0 :UInt32;  # The size of the whole memory.
  chunks @1 :List(Chunk);

  workingChunks @2 :UInt32;
  # This many chunks, at the front of the list and of the file, hold the working set's data.

  workingSet @3 :List(Run);  # The pages that a fork's first command touches, zero pages too.
  zeroed @4 :List(Run);      # In a delta: the pages that became zero.
}
