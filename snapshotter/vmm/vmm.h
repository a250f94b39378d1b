#pragma once
// What QEMU and Firecracker have in common. The long sequences block on the event loop, so call
// them from a program's top level.

#include <memory>

#include "common/error.h"
#include "guest/disks.h"
#include "snapshotter/vmm/host.h"
#include "snapshotter/vmm/vmm_process.h"

namespace fcvm {

struct VmmSpec {
  enum Start {
    BOOT,           // `memory` and `state` are empty, and save() fills them.
    RESTORE,        // `memory` is mapped privately.
    RESTORE_PAGED,  // The same, with a userfaultfd for the mapping.
    // The VMM's own way, for benchmarks to compare with. QEMU reads RAM from `state`; Firecracker
    // hands a userfaultfd to whoever listens at NATIVE_FAULT_SOCKET in its folder.
    RESTORE_NATIVE,
  };

  Host::Reader host;
  stored::Recipe::Reader recipe;
  Start start = RESTORE;
  int memory = -1;
  int state = -1;
  Path disks;    // The snapshot's folder.
  Path scratch;  // A folder for what the guest writes.
  Path cgroup = {};
  kj::Duration patience = 60 * kj::SECONDS;  // For each step of starting.
};

constexpr const char* NATIVE_FAULT_SOCKET = "faults.sock";

// Constructing one starts its process.
class Vmm {
 public:
  virtual ~Vmm() noexcept(false);

  // Sets the guest running. For RESTORE_PAGED, `whenMapped` is called once the VMM has mapped all
  // of the memory and touched none of it.
  virtual void start(kj::FunctionParam<void()> whenMapped) = 0;
  virtual kj::Own<kj::AsyncIoStream> connectGuest() = 0;
  // Stops a booted guest for good, and completes the spec's `memory` and `state`.
  virtual void save() = 0;

  // A parked VMM uses no CPU. Unparking does not wait.
  virtual kj::Promise<void> park() = 0;
  virtual void unpark() = 0;

  VmmProcess& process() { return *running; }
  int scratchDisk() const { return scratch; }

  // Waits for `step`, unless the VMM ends or the spec's patience runs out.
  template <typename T>
  T await(kj::Promise<T> step, const char* what) {
    auto interrupted =
        whenInterrupted(what).then([]() -> kj::Promise<T> { return kj::NEVER_DONE; });
    return step
        .catch_([](kj::Exception&& exception) -> kj::Promise<T> {
          // The VMM's own last words say more than a broken socket does.
          if (exception.getType() == kj::Exception::Type::DISCONNECTED) return kj::NEVER_DONE;
          return kj::mv(exception);
        })
        .exclusiveJoin(kj::mv(interrupted))
        .wait(io.waitScope);
  }

 protected:
  // Firecracker stores the paths of drives in a snapshot, so these numbers are a stored format.
  enum Slot {
    MEMORY_SLOT = 3,
    STATE_SLOT,
    KERNEL_SLOT,
    INITRAMFS_SLOT,
    CONTROL_SLOT,
    GUEST_SLOT,
    FIRST_DRIVE_SLOT
  };

  Vmm(kj::AsyncIoContext& io, VmmSpec spec) : io(io), spec(kj::mv(spec)) {}

  struct Extras {
    int control = -1;
    int guest = -1;
    bool hold = false;
    bool needsFolder = false;
  };
  void launchProcess(std::vector<std::string> arguments, Extras extras);
  std::string kernelArguments() const;

  kj::AsyncIoContext& io;
  const VmmSpec spec;

 private:
  kj::Promise<void> whenInterrupted(const char* what);

  Fd scratch;
  Path unjailedFolder;
  kj::Own<VmmProcess> running;
};

kj::Own<Vmm> launchVmm(kj::AsyncIoContext& io, VmmSpec spec);

}  // namespace fcvm
