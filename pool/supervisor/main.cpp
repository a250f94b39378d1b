// The supervisor of one fork: it starts the VMM, answers its page faults, and is the only process
// that reads what the guest says.

#include <unistd.h>

#include "common/rpc.h"
#include "pool/supervisor/exec.h"
#include "pool/supervisor/supervisor.capnp.h"
#include "snapshotter/snapshot.h"
#include "snapshotter/vm.h"

namespace fcvm {
namespace {

class SupervisorServer final : public CancellableServer<Supervisor> {
 public:
  SupervisorServer(kj::AsyncIoContext& io, Assignment::Reader job)
      : io(io), job(job), isPaged(job.getHost().getPagerObstacle().size() == 0) {}

  // Blocks, while the event loop goes on serving calls.
  void startVm() {
    KJ_IF_MAYBE (cause, kj::runCatchingExceptions([this] { restore(); })) {
      if (vm) vm->end(*cause).wait(io.waitScope);
      readiness.fulfiller->reject(kj::mv(*cause));
    } else {
      readiness.fulfiller->fulfill();
    }
  }

 private:
  void restore() {
    snapshot.emplace(job.getSnapshot().cStr());
    auto recipe = snapshot->manifest().getRecipe();
    if (job.getLazy()) emptyMemory = makeMemfd("fcvm-lazy", recipe.getMemoryBytes());
    Fd state = snapshot->deviceState();
    vm.emplace(io, VmmSpec{.host = job.getHost(),
                           .recipe = recipe,
                           .start = isPaged ? VmmSpec::RESTORE_PAGED : VmmSpec::RESTORE,
                           .memory = job.getLazy() ? emptyMemory.get() : Assignment::MEMORY_FD,
                           .state = state,
                           .disks = snapshot->folder(),
                           .scratch = job.getScratch().cStr(),
                           .cgroup = job.getCgroup().cStr(),
                           .patience = job.getPatienceSeconds() * kj::SECONDS});

    bool jailed = job.getHost().getJailed();
    std::unique_ptr<PageSource> source;
    std::optional<ChunkFile> delta;
    if (isPaged) {
      source = job.getLazy() ? lazySource(Assignment::PAGE_MAP_FD, snapshot->root())
                             : warmSource(Assignment::PAGE_MAP_FD, snapshot->manifest().getRoot());
      delta = snapshot->delta();
    }
    if (jailed) dropCapabilities();  // Before the pager's thread, which would keep its own.
    if (isPaged) vm->usePager(kj::mv(source), kj::mv(delta), counters.get());
    vm->start();

    auto greeted = vm->guest().greet(job.getHostname());
    // While the guest works on that, and before its answer is read.
    if (jailed) {
      close(Assignment::MEMORY_FD);
      confineProcess(job.getHost().getSupervisorFilter());
    }
    vm->await(kj::mv(greeted), "the guest's agent");
  }

  kj::Promise<void> identify(IdentifyContext context) override {
    if (vm) context.getResults().setVmmPid(vm->vmm().process().pid());
    return kj::READY_NOW;
  }
  kj::Promise<void> whenReady(WhenReadyContext /*context*/) override { return ready.addBranch(); }
  kj::Promise<void> whenEnded(WhenEndedContext /*context*/) override {
    return ready.addBranch().then([this] { return vm->whenEnded(); });
  }

  kj::Promise<void> park(ParkContext /*context*/) override {
    parked = true;
    return vm->vmm().park();
  }
  kj::Promise<void> activate(ActivateContext /*context*/) override {
    if (std::exchange(parked, false)) vm->vmm().unpark();
    vm->guest().setClock();
    return kj::READY_NOW;
  }

  kj::Promise<void> exec(ExecContext context) override {
    serveExec(vm->guest(), io.provider->getTimer(), context);
    return kj::READY_NOW;
  }
  kj::Promise<void> run(RunContext context) override {
    return serveRun(vm->guest(), io.provider->getTimer(), context);
  }

  kj::Promise<void> end(EndContext context) override {
    if (!vm) return kj::READY_NOW;
    auto cause = context.getParams();
    // The failures of running commands go out ahead of this reply.
    return vm->end(Failure{cause.getCode(), cause.getMessage()}.toException()).then([] {
      return kj::evalLast([] {});
    });
  }

  kj::AsyncIoContext& io;
  Assignment::Reader job;
  bool isPaged;
  bool parked = false;
  SharedCounters counters{Assignment::COUNTERS_FD};
  std::optional<Snapshot> snapshot;
  Fd emptyMemory;
  std::optional<Vm> vm;
  kj::PromiseFulfillerPair<void> readiness = kj::newPromiseAndFulfiller<void>();
  kj::ForkedPromise<void> ready = readiness.promise.fork();
};

int supervise(int /*argc*/, char** /*argv*/) {
  capnp::StreamFdMessageReader assignment(STDIN_FILENO);
  kj::AsyncIoContext io = kj::setupAsyncIo();
  auto owned = kj::heap<SupervisorServer>(io, assignment.getRoot<Assignment>());
  SupervisorServer& server = *owned;
  RpcConnection daemon(asyncSocket(io, Fd(Assignment::SOCKET_FD)),
                       Supervisor::Client(kj::mv(owned)));
  // The kernel frees everything faster than destructors could, and kills the VMM if it is left.
  auto exiting = daemon.whenDisconnected().then([] { _exit(0); }).eagerlyEvaluate(nullptr);
  server.startVm();
  exiting.wait(io.waitScope);
  return 0;
}

}  // namespace
}  // namespace fcvm

int main(int argc, char** argv) { return fcvm::reportingErrors(fcvm::supervise, argc, argv); }
