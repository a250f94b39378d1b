#include "pool/supervised_vm.h"

#include <capnp/serialize.h>
#include <unistd.h>

#include <csignal>

#include "common/error.h"
#include "common/sockets.h"
#include "pool/priority.h"

namespace fcvm {
namespace {

constexpr size_t ID_DIGITS = 12;
// After this, a supervisor that has not ended its VM is killed, and the VM with it.
constexpr kj::Duration END_GRACE = 10 * kj::SECONDS;

class DiscardedOutput final : public rpc::Output::Server {
  kj::Promise<void> write(WriteContext /*context*/) override { return kj::READY_NOW; }
  kj::Promise<void> done(DoneContext /*context*/) override { return kj::READY_NOW; }
};

}  // namespace

SupervisedVm::SupervisedVm(Site& site, const Snapshot& snapshot, Memory memory,
                           Origin::Purpose purpose)
    : site(site),
      known{.id = randomHex(ID_DIGITS), .lazy = memory.shared < 0},
      background(purpose == Origin::AS_SPARE),
      everInBackground(background),
      cgroup(site.cgroups.create(known.id, snapshot.manifest().getRecipe())),
      sockets(makeSocketPair()),
      process(spawnSupervisor(snapshot, memory, sockets.second)),
      exited(process.whenExited(site.io.unixEventPort).fork()),
      connection(kj::heap<RpcConnection>(asyncSocket(site.io, kj::mv(sockets.first)))),
      supervisor(connection->bootstrap<Supervisor>()) {
  sockets.second = nullptr;
  known.supervisorPid = process.pid();
  applyPriority();

  auto identified = supervisor.identifyRequest().send().then([this](auto reply) {
    known.vmmPid = static_cast<pid_t>(reply.getVmmPid());
    applyPriority();
  });
  auto started = supervisor.whenReadyRequest().send().ignoreResult();
  ready = explainLoss(
              identified.then([started = kj::mv(started)]() mutable { return kj::mv(started); }))
              // Again, for threads that were being born the last time.
              .then([this] { applyPriority(); })
              .fork();
}

Child SupervisedVm::spawnSupervisor(const Snapshot& snapshot, Memory memory, int socket) {
  capnp::MallocMessageBuilder message;
  auto job = message.initRoot<Assignment>();
  job.setHost(site.host());
  job.setSnapshot(snapshot.folder().native());
  job.setScratch(site.home.scratch().native());
  job.setCgroup(cgroup.path().native());
  job.setHostname(known.id);
  job.setPatienceSeconds(site.config.startTimeoutSeconds);
  job.setLazy(known.lazy);
  Fd input = makeSealedMemfd("fcvm-assignment", capnp::messageToFlatArray(message).asBytes());

  std::vector<int> fds = {input, STDERR_FILENO, STDERR_FILENO, -1, -1, -1, -1};
  fds[Assignment::SOCKET_FD] = socket;
  fds[Assignment::MEMORY_FD] = memory.shared;
  fds[Assignment::PAGE_MAP_FD] = memory.pageMap;
  fds[Assignment::COUNTERS_FD] = site.countersFd;
  static const Path program = installedFile("fcvm-pool-supervisor");
  // The daemon's environment may hold credentials, and a supervisor faces a guest.
  return spawn({program, known.id}, {.fds = fds, .inheritsEnvironment = false});
}

kj::Promise<void> SupervisedVm::explainLoss(kj::Promise<void> call) {
  return call.catch_([this](kj::Exception&& cause) -> kj::Promise<void> {
    if (cause.getType() != kj::Exception::Type::DISCONNECTED) return kj::mv(cause);
    process.signal(SIGKILL);
    return exited.addBranch().then(
        [](ChildExit exit) { fail(code::VMM_FAILED, "the fork's supervisor ", exit.describe()); });
  });
}

kj::Promise<void> SupervisedVm::whenEnded() {
  return explainLoss(supervisor.whenEndedRequest().send().ignoreResult());
}

void SupervisedVm::applyPriority() const {
  if (!everInBackground) return;
  setBackground(known.supervisorPid, background);
  if (known.vmmPid != 0) setBackground(known.vmmPid, background);
  cgroup.setIdle(background);
}

void SupervisedVm::hurry() {
  if (std::exchange(background, false)) applyPriority();
}

void SupervisedVm::activate() { activation = supervisor.activateRequest().send().ignoreResult(); }

kj::Promise<void> SupervisedVm::rehearse(std::initializer_list<capnp::Text::Reader> argv) {
  auto request = supervisor.execRequest();
  request.getCommand().setArgv(kj::arrayPtr(argv.begin(), argv.size()));
  request.getCommand().setTimeoutMs(site.config.startTimeoutSeconds * uint64_t{1000});
  request.setOutput(kj::heap<DiscardedOutput>());
  return request.send().getProcess().waitRequest().send().then([](auto reply) {
    if (reply.getExit().getTimedOut())
      fail(code::GUEST_UNRESPONSIVE, "a spare hung in its rehearsal");
  });
}

kj::Promise<void> SupervisedVm::rehearseAndPark() {
  // Through the same calls as a caller's command, so that every process on its way is warm.
  activate();
  return explainLoss(rehearse({"true"})
                         .then([this] {
                           return rehearse({"sh", "-c", "echo"});
                         })
                         .then([this] { return rehearse({"true"}); })
                         .then([this] { return supervisor.parkRequest().send().ignoreResult(); })
                         .then([this] { hurry(); }));
}

kj::Promise<void> SupervisedVm::destroy(const kj::Exception& cause) {
  hurry();
  auto request = supervisor.endRequest();
  Failure failure = describe(cause);
  request.setCode(failure.code);
  request.setMessage(failure.message);
  return request.send()
      .ignoreResult()
      .catch_([](kj::Exception&&) {})
      .exclusiveJoin(site.timer.afterDelay(END_GRACE))
      .then([this] {
        process.signal(SIGKILL);
        return exited.addBranch();
      })
      .then([this](ChildExit) { return removeCgroup(1000); });
}

kj::Promise<void> SupervisedVm::removeCgroup(int attemptsLeft) {
  // The VMM of a supervisor that was killed takes a moment to follow it.
  if (cgroup.tryRemove() || attemptsLeft == 0) return kj::READY_NOW;
  return site.timer.afterDelay(10 * kj::MILLISECONDS).then([this, attemptsLeft] {
    return removeCgroup(attemptsLeft - 1);
  });
}

}  // namespace fcvm
