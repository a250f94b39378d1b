#include "pool/warm_snapshot.h"

#include <sys/resource.h>
#include <unistd.h>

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
      nonZeroBytes(dataBytes(manifest().getRoot())),
      pageMap(PageMap::create(manifest().getRoot())),
      // Pages are checked as they are read, but disks only by the load.
      lazyForksLeft(mayStartEarly && paged && snapshot.disksLookUntouched() ? LAZY_FORKS : 0),
      loading(load().fork()) {}

WarmSnapshot::~WarmSnapshot() noexcept(false) {
  loading = nullptr;
  if (retired) site.store.remove(snapshotId);
}

kj::Promise<void> WarmSnapshot::load() {
  return inWorkerThread([this](const std::stop_token& stop) {
           setpriority(PRIO_PROCESS, gettid(), 10);
           // A pager lays the delta over each fork. Without one, it goes into the shared memory.
           memory =
               loadSealedMemory(snapshot.root(), paged ? std::nullopt : snapshot.delta(), stop);
           snapshot.verifyDisks(stop);
         })
      .then([this] { loaded = true; },
            [this](kj::Exception&& cause) {
              memory = nullptr;
              failure = blameTemplate(templateName, cause);
              kj::throwFatalException(blameTemplate(templateName, cause));
            });
}

bool WarmSnapshot::suits(Host::Reader host) const {
  return failure == nullptr && paged == hasPager(host) &&
         !platformMismatch(manifest().getPlatform(), host.getPlatform());
}

uint64_t WarmSnapshot::sharedBytes() const {
  // Without a pager, each zero page that a fork touches joins the memfd for good.
  return paged ? nonZeroBytes : manifest().getRecipe().getMemoryBytes();
}

uint64_t WarmSnapshot::bytesPerFork() const {
  return FORK_OVERHEAD_BYTES + manifest().getRecipe().getMemoryBytes() / EXPECTED_DIRTY_DIVISOR;
}

kj::Promise<kj::Own<Machine>> WarmSnapshot::start(Purpose purpose) {
  if (loaded) return startOn(memory, purpose);
  if (purpose == FOR_CALLER && failure == nullptr && lazyForksLeft > 0) {
    --lazyForksLeft;
    return startOn(-1, purpose);
  }
  return whenLoaded().then([this, purpose] { return startOn(memory, purpose); });
}

kj::Own<Machine> WarmSnapshot::startOn(int sharedMemory, Purpose purpose) {
  return kj::heap<SupervisedVm>(site, snapshot, SupervisedVm::Memory{sharedMemory, pageMap},
                                purpose)
      .attach(kj::addRef(*this));
}

void WarmSnapshot::describeTo(rpc::TemplateInfo::Builder info) const {
  using State = rpc::TemplateInfo::State;
  info.setState(loaded ? State::WARM : State::LOADING);
  info.setDataBytes(nonZeroBytes);
  if (loaded) info.setResidentBytes(residentBytes(memory));
  KJ_IF_MAYBE (cause, failure) {
    info.setState(State::FAILED);
    info.setFailure(describe(*cause).line());
  }
}

}  // namespace fcvm
