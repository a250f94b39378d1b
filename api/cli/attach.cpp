#include "api/cli/attach.h"

#include <kj/debug.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "common/child.h"
#include "common/sockets.h"

namespace fcvm::cli {
namespace {

constexpr std::array<int, 4> FORWARDED_SIGNALS = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
constexpr int SIGNAL_STATUS_BASE = 128;

// Signal handlers can reach nothing else.
int signalPipe = -1;
volatile sig_atomic_t signalsSeen = 0;
volatile sig_atomic_t lastSignal = 0;

void onSignal(int number) {
  lastSignal = number;
  signalsSeen = signalsSeen + 1;
  auto byte = static_cast<kj::byte>(number);
  // The third is for a command that ignores the others. Leaving kills it.
  if (signalsSeen >= 3 || write(signalPipe, &byte, 1) < 0) _exit(SIGNAL_STATUS_BASE + number);
}

void catchSignals() {
  for (int number : FORWARDED_SIGNALS) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As under nohup.
    action.sa_handler = onSignal;
    sigaction(number, &action, nullptr);
  }
}

kj::Promise<void> forwardSignals(kj::AsyncInputStream& caught, Execution& execution) {
  auto number = kj::heap<kj::byte>();
  auto arrived = caught.read(number.get(), 1);
  return arrived.then([&execution, number = kj::mv(number)] { return execution.signal(*number); })
      .then([&caught, &execution] { return forwardSignals(caught, execution); });
}

// Blocking is the back-pressure. A stalled reader must still not make this process unkillable.
void writeOutput(int fd, Bytes bytes) {
  while (bytes.size() > 0) {
    ssize_t count = write(fd, bytes.begin(), bytes.size());
    if (count < 0 && errno == EPIPE) _exit(SIGNAL_STATUS_BASE + SIGPIPE);
    if (count < 0 && errno != EAGAIN && errno != EINTR) failIo("write", "the command's output");
    bytes = bytes.slice(std::max<ssize_t>(count, 0), bytes.size());
    if (bytes.size() == 0) return;
    pollfd writable{fd, POLLOUT, 0};
    constexpr int STALL_MS = 1000;
    if (poll(&writable, 1, STALL_MS) == 0 && lastSignal != 0)
      _exit(SIGNAL_STATUS_BASE + lastSignal);
  }
}

// On a thread, because stdin may be a file or a terminal, which an event loop cannot read.
void pumpStdin(const kj::Executor& loop, Execution& execution) {
  std::array<kj::byte, 65536> block;
  for (;;) {
    ssize_t count = read(STDIN_FILENO, block.data(), block.size());
    if (count == 0) return loop.executeSync([&] { return execution.closeStdin(); });
    if (count > 0) {
      loop.executeSync([&] { return execution.write({block.data(), static_cast<size_t>(count)}); });
    } else if (errno == EAGAIN || errno == EINTR) {
      pollfd readable{STDIN_FILENO, POLLIN, 0};
      poll(&readable, 1, -1);
    } else {
      // Ending the input here would pass off a part as the whole.
      complain(text("cannot read stdin: ", strerrordesc_np(errno), " (", code::IO_ERROR.name, ')'));
      _exit(OUR_FAILURE_STATUS);
    }
  }
}

}  // namespace

void attach(Session& session, rpc::Fork::Client fork, kj::Promise<void> forkReady,
            rpc::Command::Reader command, bool passStdin) {
  Execution execution(
      fork, command, passStdin, [](rpc::Output::Stream stream, Bytes bytes) -> kj::Promise<void> {
        writeOutput(stream == rpc::Output::Stream::STDOUT ? STDOUT_FILENO : STDERR_FILENO, bytes);
        return kj::READY_NOW;
      });
  auto exited = execution.wait();
  session.wait(forkReady);

  Pipe signals = makePipe();
  signalPipe = signals.writeEnd;
  catchSignals();
  auto caught = session.io.lowLevelProvider->wrapInputFd(kj::mv(signals.readEnd));
  auto forwarding = forwardSignals(*caught, execution).eagerlyEvaluate([](kj::Exception&&) {});
  if (passStdin) {
    // If the fork fails, the wait below says why.
    std::thread([&loop = kj::getCurrentThreadExecutor(), &execution] {
      kj::runCatchingExceptions([&] { pumpStdin(loop, execution); });
    }).detach();
  }

  // No unwinding from here: that thread may be blocked for good. The connection closes with the
  // process, which is what releases an attached fork.
  try {
    auto reply = session.wait(exited);
    if (reply.getExit().hasMessage()) complain(reply.getExit().getMessage());
    _exit(reply.getExit().getStatus());
  } catch (const kj::Exception& cause) {
    complain(describe(cause).line());
    _exit(OUR_FAILURE_STATUS);
  }
}

}  // namespace fcvm::cli
