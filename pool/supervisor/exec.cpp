#include "pool/supervisor/exec.h"

#include <csignal>
#include <utility>

#include "common/error.h"
#include "common/rpc.h"
#include "common/units.h"

namespace fcvm {
namespace {

constexpr size_t MAX_CAPTURED_BYTES = 16 * MIB;
constexpr uint8_t TIMED_OUT_STATUS = 124;
constexpr uint8_t SIGNAL_STATUS_BASE = 128;
// How long a guest has to confirm a kill before the caller is answered without it.
constexpr kj::Duration KILL_GRACE = 2 * kj::SECONDS;
// More than the link and the command's pipes can hold.
constexpr uint64_t MAX_OUTPUT_AFTER_KILL = 4 * MIB;

void describeCommand(rpc::Command::Reader command, bool hasStdin, link::Spawn::Builder spawn) {
  auto checked = [](capnp::Text::Reader string) {
    if (string.findFirst('\0') != nullptr)
      fail(code::BAD_REQUEST, "a command cannot hold a NUL byte");
    return string.asBytes();
  };
  auto copy = [&](capnp::List<capnp::Text>::Reader from, capnp::List<capnp::Data>::Builder to) {
    for (unsigned index = 0; index < from.size(); ++index) to.set(index, checked(from[index]));
  };
  if (command.getArgv().size() == 0) fail(code::BAD_REQUEST, "a command needs a program to run");
  for (auto variable : command.getEnv()) {
    if (variable.findFirst('=').orDefault(0) == 0) {
      fail(code::BAD_REQUEST, "each entry of a command's environment must be NAME=VALUE");
    }
  }
  copy(command.getArgv(), spawn.initArgv(command.getArgv().size()));
  copy(command.getEnv(), spawn.initEnv(command.getEnv().size()));
  spawn.setWorkdir(checked(command.getWorkdir()));
  checked(command.getUser());
  spawn.setUser(command.getUser());
  spawn.setHasStdin(hasStdin);
}

// A command with its time limit, which is kept here because a guest cannot be relied on to.
class Job : public kj::Refcounted {
 public:
  Job(GuestLink& guest, kj::Timer& timer, rpc::Command::Reader request, bool hasStdin,
      GuestCommand::OutputHandler handler)
      : timer(timer),
        limit(request.getTimeoutMs()),
        command(guest.start([&](auto spawn) { describeCommand(request, hasStdin, spawn); },
                            kj::mv(handler))),
        ended(command->whenExited().exclusiveJoin(enforceLimit()).fork()) {}

  GuestCommand& guestCommand() { return *command; }
  kj::Promise<CommandExit> whenEnded() { return ended.addBranch(); }

  void report(const CommandExit& exit, rpc::Exit::Builder out) const {
    out.setSignal(exit.signal);
    out.setStatus(exit.signal != 0 ? SIGNAL_STATUS_BASE + exit.signal : exit.status);
    if (killedForTime && exit.signal == SIGKILL) {
      out.setStatus(TIMED_OUT_STATUS);
      out.setTimedOut(true);
      out.setMessage(
          text("the command was killed after its time limit of ", formatDuration(limit)));
    } else if (exit.outOfMemory) {
      out.setOutOfMemory(true);
      out.setMessage("the guest ran out of memory, and its kernel killed the command");
    } else if (!exit.startError.empty()) {
      out.setMessage(exit.startError);
    }
  }

 private:
  kj::Promise<CommandExit> enforceLimit() {
    if (limit.count() == 0) return kj::NEVER_DONE;
    return timer.afterDelay(boundedMilliseconds(limit.count())).then([this] {
      killedForTime = true;
      outputAtKill = command->outputBytes();
      command->signal(SIGKILL);
      return giveUpAfterGrace();
    });
  }

  kj::Promise<CommandExit> giveUpAfterGrace() {
    return timer.afterDelay(KILL_GRACE).then([this]() -> kj::Promise<CommandExit> {
      // The exit may only be waiting behind output that the caller is slow to take.
      bool wasDelivering = std::exchange(sawDelivery, command->isDelivering());
      bool isPlausible = command->outputBytes() - outputAtKill <= MAX_OUTPUT_AFTER_KILL;
      if ((wasDelivering || sawDelivery) && isPlausible) return giveUpAfterGrace();
      command->abandon();
      return CommandExit{.signal = SIGKILL, .startError = {}};
    });
  }

  kj::Timer& timer;
  std::chrono::milliseconds limit;
  bool killedForTime = false;
  bool sawDelivery = false;
  uint64_t outputAtKill = 0;
  kj::Own<GuestCommand> command;
  kj::ForkedPromise<CommandExit> ended;
};

class ProcessServer final : public CancellableServer<rpc::Process> {
 public:
  ProcessServer(kj::Own<Job> started, kj::Maybe<rpc::Output::Client> output)
      : job(kj::mv(started)),
        closed(job->whenEnded()
                   .then([output = kj::mv(output)](const CommandExit&) mutable {
                     KJ_IF_MAYBE (sink, output) {
                       // Not awaited, which would cost the caller a round trip; and it must
                       // survive this object, or the output before it might be cancelled.
                       sink->doneRequest().send().detach([](kj::Exception&&) {});
                     }
                   })
                   .eagerlyEvaluate([](kj::Exception&&) {})) {}
  ~ProcessServer() { job->guestCommand().abandon(); }

  kj::Promise<void> wait(WaitContext context) override {
    return job->whenEnded().then([this, context](const CommandExit& exit) mutable {
      job->report(exit, context.getResults().initExit());
    });
  }

  kj::Promise<void> signal(SignalContext context) override {
    uint8_t number = context.getParams().getNumber();
    if (number == 0 || number >= NSIG) fail(code::BAD_REQUEST, "there is no signal ", number);
    job->guestCommand().signal(number);
    return kj::READY_NOW;
  }

 private:
  kj::Own<Job> job;
  kj::Promise<void> closed;
};

class InputServer final : public rpc::Input::Server {
 public:
  explicit InputServer(kj::Own<Job> job) : job(kj::mv(job)) {}

  kj::Promise<void> write(WriteContext context) override {
    return job->guestCommand().write(context.getParams().getBytes());
  }
  kj::Promise<void> done(DoneContext /*context*/) override {
    job->guestCommand().closeStdin();
    return kj::READY_NOW;
  }

 private:
  kj::Own<Job> job;
};

}  // namespace

void serveExec(GuestLink& guest, kj::Timer& timer, ExecContext context) {
  auto request = context.getParams();
  kj::Maybe<rpc::Output::Client> output;
  if (request.hasOutput()) output = request.getOutput();

  auto forward = [output](link::FrameKind stream, Bytes bytes) mutable -> kj::Promise<void> {
    KJ_IF_MAYBE (sink, output) {
      auto write =
          sink->writeRequest(capnp::MessageSize{bytes.size() / sizeof(capnp::word) + 8, 0});
      write.setStream(stream == link::FrameKind::STDOUT ? rpc::Output::Stream::STDOUT
                                                        : rpc::Output::Stream::STDERR);
      write.setBytes(bytes);
      return write.send();
    }
    return kj::READY_NOW;
  };
  auto job = kj::refcounted<Job>(guest, timer, request.getCommand(), request.getHasStdin(),
                                 kj::mv(forward));
  if (request.getHasStdin()) context.getResults().setStdin(kj::heap<InputServer>(kj::addRef(*job)));
  context.getResults().setProcess(kj::heap<ProcessServer>(kj::mv(job), kj::mv(output)));
}

kj::Promise<void> serveRun(GuestLink& guest, kj::Timer& timer, RunContext context) {
  struct Captured {
    std::string out;
    std::string err;
  };
  auto captured = kj::heap<Captured>();
  auto capture = [&both = *captured](link::FrameKind stream, Bytes bytes) -> kj::Promise<void> {
    if (both.out.size() + both.err.size() + bytes.size() > MAX_CAPTURED_BYTES) {
      return error(code::LIMIT_EXCEEDED, "`run` returns at most 16 MiB of output; use `exec`");
    }
    (stream == link::FrameKind::STDOUT ? both.out : both.err).append(asChars(bytes));
    return kj::READY_NOW;
  };

  Bytes input = context.getParams().getStdin();
  auto job = kj::refcounted<Job>(guest, timer, context.getParams().getCommand(), input.size() > 0,
                                 kj::mv(capture));
  kj::Promise<void> fed = kj::READY_NOW;
  if (input.size() > 0)
    fed = job->guestCommand().write(input).then([&job = *job] { job.guestCommand().closeStdin(); });

  auto finished =
      fed.then([&job = *job] { return job.whenEnded(); })
          .then([context, &job = *job, &both = *captured](const CommandExit& exit) mutable {
            auto results = context.getResults();
            job.report(exit, results.initExit());
            results.setStdout(asBytes(both.out));
            results.setStderr(asBytes(both.err));
          });
  return finished.attach(kj::mv(job)).attach(kj::mv(captured));
}

}  // namespace fcvm
