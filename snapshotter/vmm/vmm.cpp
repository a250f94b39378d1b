#include "snapshotter/vmm/vmm.h"

#include <kj/debug.h>
#include <sys/stat.h>

#include "common/home.h"
#include "common/units.h"
#include "snapshotter/vmm/firecracker.h"
#include "snapshotter/vmm/qemu.h"
#include "snapshotter/vmm/x86.h"

namespace fcvm {
namespace {

constexpr uint64_t PLACEHOLDER_BYTES = 4 * KIB;

// A copy that a VMM of any uid can read.
Fd readableCopy(const char* name) {
  Fd copy = makeMemfd(name);
  copySparse(openFile(installedFile(name)), copy);
  return copy;
}

}  // namespace

Vmm::~Vmm() noexcept(false) {
  running = nullptr;
  std::error_code sweptAtNextStart;
  if (!unjailedFolder.empty()) std::filesystem::remove_all(unjailedFolder, sweptAtNextStart);
}

void Vmm::launchProcess(std::vector<std::string> arguments, Extras extras) {
  // With no name, it is gone when its processes are, however they end.
  scratch = openFile(spec.scratch, O_TMPFILE | O_RDWR);
  KJ_SYSCALL(fchmod(scratch, 0666));
  Fd storedScratch = openFile(spec.disks / guest::DRIVE_NAMES[guest::SCRATCH]);
  resizeFile(scratch, fileSize(storedScratch));

  bool booting = spec.start == VmmSpec::BOOT;
  Fd kernel = booting ? readableCopy("vmlinux") : Fd();
  Fd initramfs = booting ? readableCopy("initramfs.cpio") : Fd();
  Fd placeholder = makeMemfd("fcvm-placeholder", PLACEHOLDER_BYTES);
  Pipe noInput = makePipe();

  arguments.insert(arguments.begin(), spec.host.getProgram());
  LaunchPlan plan{.host = spec.host,
                  .argv = kj::mv(arguments),
                  .fds = {noInput.readEnd.get(), -1, -1, spec.memory, spec.state, kernel.get(),
                          initramfs.get(), extras.control, extras.guest},
                  .maxFileBytes = std::max(fileSize(scratch), 2 * spec.recipe.getMemoryBytes()),
                  .cgroup = spec.cgroup,
                  .wantsUffd = spec.start == VmmSpec::RESTORE_PAGED,
                  .wantsHold = spec.start == VmmSpec::RESTORE_PAGED && extras.hold};
  for (int drive = 0; drive < guest::DRIVE_COUNT; ++drive) {
    if (drive < guest::SCRATCH) {
      plan.fds.emplace_back(spec.disks / guest::DRIVE_NAMES.at(drive));
    } else {
      plan.fds.emplace_back(drive == guest::SCRATCH ? scratch.get() : placeholder.get());
    }
  }
  if (extras.needsFolder && !spec.host.getJailed()) {
    plan.unjailedFolder = unjailedFolder = spec.scratch / randomHex(12);
    makePrivateDirectory(unjailedFolder);
  }
  running = kj::heap<VmmProcess>(io, kj::mv(plan));
  copySparse(storedScratch, scratch);  // While the VMM starts up.
}

std::string Vmm::kernelArguments() const {
  // The console gets nothing but emergencies, unadorned, for VmmProcess to read. The rest keeps an
  // idle guest idle, and a fork from dirtying pages that it has no need to.
  std::string arguments =
      text(arch::KERNEL_ARGUMENTS,
           " loglevel=1 printk.time=0 panic=-1 nowatchdog audit=0 lsm=landlock init_on_alloc=0"
           " transparent_hugepage=madvise cryptomgr.notests tsc=reliable psi=0 noautogroup"
           " sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=120");
  if (spec.host.getPlatform().getVmm() == VmmKind::QEMU_TCG) {
    // An emulated CPU does not speculate, and cannot calibrate its clock on a busy host.
    arguments +=
        text(" mitigations=off hardened_usercopy=off randomize_kstack_offset=off tsc_early_khz=",
             spec.host.getPlatform().getTscKhz());
  }
  return arguments;
}

kj::Promise<void> Vmm::whenInterrupted(const char* what) {
  return afterDelay(io, spec.patience)
      .then([this, what] {
        fail(code::GUEST_UNRESPONSIVE, "waited ", spec.patience / kj::SECONDS, "s for ", what);
      })
      .exclusiveJoin(running->whenEnded());
}

kj::Own<Vmm> launchVmm(kj::AsyncIoContext& io, VmmSpec spec) {
  if (spec.host.getPlatform().getVmm() == VmmKind::FIRECRACKER) {
    return kj::heap<Firecracker>(io, kj::mv(spec));
  }
  return kj::heap<Qemu>(io, kj::mv(spec));
}

}  // namespace fcvm
