#include "pool/warm_snapshot.h"

#include <sys/resource.h>
#include <unistd.h>

#include <array>

#include "common/error.h"
#include "common/units.h"
#include "common/worker.h"
#include "memfd/loader.h"
#include "memfd/page_map.h"
#include "pool/supervised_vm.h"

namespace fcvm {
namespace {

// Each holds a private copy of all that it touches, so a burst is better off waiting.
constexpr unsigned LAZY_FORKS = 4;
// A VMM and a supervisor, and the share of its memory that a guest is expected to write.
constexpr uint64_t FORK_OVERHEAD_BYTES = 48 * MIB;
constexpr uint64_t EXPECTED_DIRTY_DIVISOR = 16;

bool hasPager(Host::Reader host) { return host.getPagerObstacle().size() == 0; }

}  // namespace

kj::Exception blameTemplate(const std::string& name, const kj::Exception& cause) {
  Failure failure = describe(cause);
  if (!failure.is(code::SNAPSHOT_DAMAGED) || failure.message.starts_with("template "))
    return kj::cp(cause);
  return error(code::SNAPSHOT_DAMAGED, "template \"", name, "\" is damaged: ", failure.message,
               "; rebuild it with `fcvm-pool build ", name, '`');
}

WarmSnapshot::WarmSnapshot(Site& site, std::string templateName, std::string id, bool mayStartEarly)
    : site(site),
      templateName(kj::mv(templateName)),
      snapshotId(kj::mv(id)),
      snapshot(site.store.snapshotFolder(snapshotId)),
      paged(hasPager(site.host())),
      jailed(site.host().getJailed()),
      mayStartEarly(mayStartEarly),
      nonZeroBytes(dataBytes(manifest().getRoot())),
      pageMap(PageMap::create(manifest().getRoot())) {}

WarmSnapshot::~WarmSnapshot() noexcept(false) {
  loading = nullptr;
  if (retired) site.store.remove(snapshotId);
}

kj::Promise<void> WarmSnapshot::load() {
  if (state != COLD) return loading.addBranch();
  state = LOADING;
  // Pages are checked as they are read, but disks only by the load.
  lazyForksLeft = mayStartEarly && paged && snapshot.disksLookUntouched() ? LAZY_FORKS : 0;
  auto work = [this](const std::stop_token& stop) {
    setpriority(PRIO_PROCESS, gettid(), 10);
    // A pager lays the delta over each fork. Without one, it goes into the shared memory.
    memory = loadSealedMemory(snapshot.root(), paged ? std::nullopt : snapshot.delta(), stop);
    snapshot.verifyDisks(stop);
  };
  auto onFailure = [this](kj::Exception&& cause) {
    state = FAILED;
    memory = nullptr;
    failure = blameTemplate(templateName, cause);
    kj::throwFatalException(blameTemplate(templateName, cause));
  };
  loading = inWorkerThread(work).then([this] { state = LOADED; }, kj::mv(onFailure)).fork();
  return loading.addBranch();
}

void WarmSnapshot::unload() {
  if (state != LOADED) return;
  state = COLD;
  memory = nullptr;
}

bool WarmSnapshot::suits(Host::Reader host) const {
  return state != FAILED && paged == hasPager(host) && jailed == host.getJailed() &&
         !platformMismatch(manifest().getPlatform(), host.getPlatform());
}

uint64_t WarmSnapshot::sharedBytes() const {
  // Without a pager, each zero page that a fork touches joins the memfd for good.
  return paged ? nonZeroBytes : manifest().getRecipe().getMemoryBytes();
}

uint64_t WarmSnapshot::bytesPerFork() const {
  return FORK_OVERHEAD_BYTES + manifest().getRecipe().getMemoryBytes() / EXPECTED_DIRTY_DIVISOR;
}

kj::Promise<void> WarmSnapshot::whenStartable(Purpose purpose) {
  if (state != LOADING || purpose != FOR_CALLER || lazyForksLeft == 0) return load();
  --lazyForksLeft;
  return kj::READY_NOW;
}

kj::Own<Machine> WarmSnapshot::start(Purpose purpose) {
  KJ_IF_MAYBE (cause, failure) kj::throwFatalException(kj::cp(*cause));
  SupervisedVm::Memory files{state == LOADED ? memory.get() : -1, pageMap};
  return kj::heap<SupervisedVm>(site, snapshot, files, purpose).attach(kj::addRef(*this));
}

void WarmSnapshot::describeTo(rpc::TemplateInfo::Builder info) const {
  using Shown = rpc::TemplateInfo::State;
  constexpr std::array SHOWN = {Shown::COLD, Shown::LOADING, Shown::WARM, Shown::FAILED};
  info.setState(SHOWN.at(state));
  info.setDataBytes(nonZeroBytes);
  if (state == LOADED) info.setResidentBytes(residentBytes(memory));
  KJ_IF_MAYBE (cause, failure) {
    info.setFailure(describe(*cause).line());
  }
}

}  // namespace fcvm
