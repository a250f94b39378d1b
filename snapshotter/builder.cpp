// Builds one snapshot. It is a program of its own because it parses images and talks to a guest,
// and neither belongs in the daemon.

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "common/home.h"
#include "snapshotter/build.capnp.h"
#include "snapshotter/image/disks.h"
#include "snapshotter/snapshot.h"
#include "snapshotter/store.h"
#include "snapshotter/vm.h"

namespace fcvm {
namespace {

void say(const std::string& line) { writeAll(STDOUT_FILENO, asBytes(line + '\n')); }

class Builder {
 public:
  explicit Builder(BuildJob::Reader job)
      : job(job),
        recipe(job.getRecipe()),
        store(job.getStore().cStr()),
        folder(store.stagingFolder(job.getSnapshot())),
        memory(makeMemfd("fcvm-build-memory", recipe.getMemoryBytes())),
        state(makeMemfd("fcvm-build-state")) {}

  void run() {
    makePrivateDirectory(folder);
    say(text("packing ", printable(recipe.getImage().cStr())));
    makeDisks();
    say(text("booting under ", nameOf(job.getHost().getPlatform().getVmm())));
    bootAndSave();
    std::vector<PageRun> workingSet = tryOutSnapshot();
    say("storing the snapshot");
    commit(workingSet);
  }

 private:
  Path diskPath(guest::Drive drive) const { return folder / guest::DRIVE_NAMES.at(drive); }

  void copyToDisk(int from, guest::Drive drive) const {
    copySparse(from, openFile(diskPath(drive), O_WRONLY | O_CREAT | O_TRUNC));
  }

  void makeDisks() const {
    if (job.hasReuseImageOf()) {
      Snapshot previous(store.snapshotFolder(job.getReuseImageOf()));
      previous.verifyDisk(guest::IMAGE);
      copyToDisk(openFile(previous.folder() / guest::DRIVE_NAMES[guest::IMAGE]), guest::IMAGE);
    } else {
      makeImageDisk(recipe.getImage(), diskPath(guest::IMAGE));
    }
    copyToDisk(openFile(installedFile("modules.sqfs")), guest::MODULES);
    makeWorkDisk(recipe.getDiskBytes(), diskPath(guest::WORK));
    makeScratchDisk(recipe.getDiskBytes(), diskPath(guest::SCRATCH));
    // The store's folders keep others out; the VMM's own uid must get in.
    for (guest::Drive drive : {guest::IMAGE, guest::MODULES, guest::WORK}) {
      std::filesystem::permissions(diskPath(drive), std::filesystem::perms(0444));
    }
  }

  VmmSpec specFor(VmmSpec::Start start, int memoryFd, int stateFd) const {
    return {.host = job.getHost(),
            .recipe = recipe,
            .start = start,
            .memory = memoryFd,
            .state = stateFd,
            .disks = folder,
            .scratch = job.getScratch().cStr(),
            .patience = job.getPatienceSeconds() * kj::SECONDS};
  }

  // What every fork does first. The image may lack these programs, and the attempt still counts.
  static void exercise(Vm& vm) {
    vm.start();
    vm.await(vm.guest().greet(randomHex(12)), "the guest's agent");
    vm.guest().setClock();
    vm.await(vm.guest().run({"true"}), "a first command");
    vm.await(vm.guest().run({"sh", "-c", "echo"}), "a first shell");
  }

  void warmUp(Vm& vm) const {
    if (recipe.getWarmup().size() == 0) return;
    std::string shown = printable(recipe.getWarmup().cStr());
    say(text("warming up: ", shown));
    CommandExit exit = vm.await(vm.guest().run({"sh", "-c", recipe.getWarmup()}), "the warm-up");
    if (exit.status == 0 && exit.signal == 0) return;
    ChildExit ending{exit.signal != 0, exit.signal != 0 ? exit.signal : exit.status};
    fail(code::BUILD_FAILED, "the warm-up `", shown, "` ", ending.describe(), ' ', exit.startError);
  }

  void bootAndSave() {
    Vm vm(io, specFor(VmmSpec::BOOT, memory, state));
    exercise(vm);
    warmUp(vm);
    vm.await(vm.guest().quiesce(), "the guest to hold still");
    // Whatever the kernel has put off would otherwise run again in every fork.
    vm.await(afterDelay(io, 300 * kj::MILLISECONDS), "the guest to settle");
    vm.vmm().save();
    copyToDisk(vm.vmm().scratchDisk(), guest::SCRATCH);
  }

  // Forks the snapshot once, which proves it. Returns the pages that this touched, if known.
  std::vector<PageRun> tryOutSnapshot() {
    bool paged = job.getHost().getPagerObstacle().size() == 0;
    std::vector<Page> touched;
    {
      PagerCounters counters{};
      Fd empty = makeMemfd("fcvm-trial", recipe.getMemoryBytes());
      Fd ownState = openFile(pathOfFd(state));
      Vm vm(io, paged ? specFor(VmmSpec::RESTORE_PAGED, empty, ownState)
                      : specFor(VmmSpec::RESTORE, memory, ownState));
      if (paged) vm.usePager(recordingSource(memory, touched), {}, counters);
      exercise(vm);
    }
    std::ranges::sort(touched);
    touched.erase(std::unique(touched.begin(), touched.end()), touched.end());
    std::vector<PageRun> runs;
    for (Page page : touched) appendPage(runs, page);
    return runs;
  }

  void commit(const std::vector<PageRun>& workingSet) {
    capnp::MallocMessageBuilder message;
    auto manifest = message.initRoot<stored::Manifest>();
    manifest.setPlatform(job.getHost().getPlatform());
    manifest.setRecipe(recipe);
    manifest.setCreated(std::time(nullptr));
    manifest.setDeviceState(asBytes(readAll(openFile(pathOfFd(state)))));
    recordDisks(folder, manifest);
    writeRoot(memory, workingSet, openFile(folder / ROOT_FILE, O_WRONLY | O_CREAT | O_EXCL, 0400),
              manifest.initRoot());
    store.commit(job.getSnapshot(), message);
  }

  BuildJob::Reader job;
  stored::Recipe::Reader recipe;
  Store store;
  Path folder;
  Fd memory;
  Fd state;
  kj::AsyncIoContext io = kj::setupAsyncIo();
};

}  // namespace
}  // namespace fcvm

int main() {
  try {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    capnp::StreamFdMessageReader job(STDIN_FILENO);
    fcvm::Builder(job.getRoot<fcvm::BuildJob>()).run();
    return 0;
  } catch (...) {
    fcvm::Failure failure = fcvm::describeCaught();
    std::printf("[%s] %s\n", failure.code.c_str(), fcvm::printable(failure.message).c_str());
    return 1;
  }
}
