@0xf2c6184ad97b3e05;

using Cxx = import "/capnp/c++.capnp";
$Cxx.namespace("fcvm");

struct BuildJob {
  # What the builder program reads from stdin. It prints a line for each step, and if it fails,
  # a last one of the form "[code] message".

  host @0 :import "/snapshotter/vmm/host.capnp".Host;
  recipe @1 :import "/snapshotter/snapshot.capnp".Recipe;
  store @2 :Text;
  scratch @3 :Text;
  snapshot @4 :Text;  # The id to commit.
  patienceSeconds @5 :UInt32;

  reuseImageOf @6 :Text;
  # A snapshot to take the image from, in place of the recipe's source, which may have changed.
}
