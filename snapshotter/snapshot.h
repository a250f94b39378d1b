#pragma once

#include <capnp/message.h>

#include <stop_token>

#include "guest/disks.h"
#include "memfd/chunk_file.h"
#include "snapshotter/snapshot.capnp.h"

namespace fcvm {

constexpr const char* MANIFEST_FILE = "manifest";
constexpr const char* ROOT_FILE = "root.chunks";
constexpr const char* DELTA_FILE = "delta.chunks";

// A complete snapshot's folder, open for reading.
class Snapshot {
 public:
  explicit Snapshot(Path folder);

  const Path& folder() const { return location; }
  stored::Manifest::Reader manifest() const { return contents; }
  ChunkFile root() const { return chunkFile(ROOT_FILE, contents.getRoot()); }
  std::optional<ChunkFile> delta() const;
  // A new file for one VMM to load.
  Fd deviceState() const;

  // Whether every disk has the size and time that it was stored with. Costs no reading.
  bool disksLookUntouched() const;
  // Reads the disk, and throws `snapshot_damaged` if it is not as it was stored.
  void verifyDisk(guest::Drive drive, const std::stop_token& stop = {}) const;
  void verifyDisks(const std::stop_token& stop) const;

 private:
  Fd openPart(const char* name) const;
  ChunkFile chunkFile(const char* name, stored::Layer::Reader index) const;

  Path location;
  kj::Own<capnp::MessageReader> record;
  stored::Manifest::Reader contents;
};

// Makes the disks in `folder` read-only, and lists them in the manifest.
void recordDisks(const Path& folder, stored::Manifest::Builder manifest);

}  // namespace fcvm
