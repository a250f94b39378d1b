#include "bench/baselines.h"

#include "bench/copying_handler.h"
#include "memfd/loader.h"
#include "snapshotter/vm.h"
#include "snapshotter/vmm/qemu.h"

namespace fcvm::bench {

Baselines::Baselines(kj::AsyncIoContext& io, const Workbench& workbench, HostOptions options)
    : host(probeHost({.vmm = options.vmm, .jail = false, .pager = false})),
      snapshot(workbench.snapshotFolder()),
      scratch(workbench.home().scratch()),
      memoryFile(workbench.home().state / "memory"),
      nativeStateFile(workbench.home().state / "migration") {
  // Through a memfd, so that the file is written in order and lies on the disk in order.
  copySparse(loadSealedMemory(snapshot.root(), snapshot.delta()),
             openFile(memoryFile, O_RDWR | O_CREAT));
  if (!isFirecracker()) saveNativeState(io);
}

VmmSpec Baselines::specFor(VmmSpec::Start start, int memory, int state) const {
  return {.host = *host,
          .recipe = snapshot.manifest().getRecipe(),
          .start = start,
          .memory = memory,
          .state = state,
          .disks = snapshot.folder(),
          .scratch = scratch};
}

void Baselines::saveNativeState(kj::AsyncIoContext& io) const {
  Fd memory = openFile(memoryFile);
  Fd state = snapshot.deviceState();
  Qemu qemu(io, specFor(VmmSpec::RESTORE, memory, state));
  qemu.start([] {});
  qemu.saveNative(openFile(nativeStateFile, O_WRONLY | O_CREAT));
}

double Baselines::time(kj::AsyncIoContext& io, Way way, const Words& command,
                       const std::function<void(pid_t)>& whileAlive) const {
  auto start = Clock::now();
  Fd memory = openFile(memoryFile);
  Fd state = way == NATIVE && !isFirecracker() ? openFile(nativeStateFile) : snapshot.deviceState();
  std::optional<CopyingHandler> handler;
  Vm vm(io, specFor(way == NATIVE ? VmmSpec::RESTORE_NATIVE : VmmSpec::RESTORE, memory, state));
  if (way == NATIVE && isFirecracker()) {
    handler.emplace(vm.vmm().process().inFolder(NATIVE_FAULT_SOCKET), memory);
  }
  vm.start();
  auto greeted = vm.guest().greet("baseline");  // The command follows it without waiting.
  CommandExit exit = vm.await(vm.guest().run(command), "the command");
  double elapsed = millisecondsSince(start);

  requireSuccess(exit.status + exit.signal, command);
  if (whileAlive) whileAlive(vm.vmm().process().pid());
  return elapsed;
}

void Baselines::evictFiles() const {
  evict(memoryFile);
  evict(snapshot.folder());
}

}  // namespace fcvm::bench
