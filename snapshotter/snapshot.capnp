@0xa83f5d17c6e2b949;
# The store's records; docs/store.md places them. A stored format: it only grows.

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm::stored");

using Layer = import "/memfd/layer.capnp".Layer;

struct Recipe {
  image @0 :Text;  # "builtin:base", or "rootfs:" and an absolute path.
  cpus @1 :UInt32;
  memoryBytes @2 :UInt64;
  diskBytes @3 :UInt64;
  warmup @4 :Text;  # A shell command to run before the snapshot.
}

struct Platform {
  # What saved device state depends on. A snapshot runs only where all of it is the same.
  vmm @0 :Vmm;
  vmmVersion @1 :Text;
  cpu @2 :Text;
  hostKernel @3 :Text;
  tscKhz @4 :UInt32;  # A measurement, so compared loosely.

  enum Vmm {
    qemuTcg @0;
    qemuKvm @1;
    firecracker @2;
  }
}

struct Disk {
  name @0 :Text;  # Its file in the snapshot's folder.
  bytes @1 :UInt64;
  modified @2 :Int64;  # The file's mtime, in nanoseconds.
  checksum @3 :UInt64;  # XXH3 of each non-zero 4 KiB block, with its offset.
}

struct Manifest {
  platform @0 :Platform;
  recipe @1 :Recipe;
  created @2 :Int64;  # Seconds since 1970.
  deviceState @3 :Data;  # In the VMM's own format.
  disks @4 :List(Disk);
  root @5 :Layer;  # Indexes root.chunks.
  delta @6 :Layer;  # Indexes delta.chunks, if present.
}

struct Template {
  snapshot @0 :Text;  # The id of the one that new forks get.
  recipe @1 :Recipe;
}
