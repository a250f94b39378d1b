#pragma once
// Per-fork limits, where the host delegates a part of cgroup v2 to the daemon.

#include "common/files.h"
#include "snapshotter/snapshot.capnp.h"

namespace fcvm {

// Why a daemon in this process's place could not have them, or nothing if it could.
std::optional<std::string> cgroupObstacle();
// The tightest memory limit on this process, or UINT64_MAX.
uint64_t cgroupMemoryLimit();

class CgroupTree {
 public:
  // One for each home. Whatever an earlier daemon left is removed.
  explicit CgroupTree(const Path& home);
  CgroupTree(const CgroupTree&) = delete;
  ~CgroupTree();

  bool isAvailable() const { return !folder.empty(); }
  // The folder of a new cgroup for one VMM, or nothing if there are none.
  Path create(const std::string& id, stored::Recipe::Reader recipe) const;

 private:
  void removeLeftovers() const;

  Path folder;
  std::string prefix;
};

}  // namespace fcvm
