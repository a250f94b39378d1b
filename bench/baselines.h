#pragma once

#include <functional>

#include "bench/workbench.h"
#include "snapshotter/vmm/vmm.h"

namespace fcvm::bench {

// The usual ways to restore the same snapshot on the same VMM: no pool, supervisor, pager or jail.
class Baselines {
 public:
  enum Way {
    ON_DEMAND,  // Start the VMM, map the memory file privately, load the device state.
    NATIVE,     // QEMU: RAM in the migration stream. Firecracker: its Uffd back end, copying.
  };

  Baselines(kj::AsyncIoContext& io, const Workbench& workbench, HostOptions options);

  // Milliseconds to the command's exit. `whileAlive` then gets the VMM's pid, untimed.
  double time(kj::AsyncIoContext& io, Way way, const Words& command,
              const std::function<void(pid_t)>& whileAlive = {}) const;
  void evictFiles() const;

  bool isFirecracker() const { return host->getPlatform().getVmm() == VmmKind::FIRECRACKER; }

 private:
  VmmSpec specFor(VmmSpec::Start start, int memory, int state) const;
  void saveNativeState(kj::AsyncIoContext& io) const;

  kj::Own<Host::Reader> host;
  Snapshot snapshot;
  Path scratch;
  Path memoryFile;
  Path nativeStateFile;
};

}  // namespace fcvm::bench
