#include "guest/agent/agent.h"

#include <sys/reboot.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

namespace fcvm::guest {
namespace {

constexpr size_t LINK_BACKLOG_BYTES = 128 << 10;

kj::AutoCloseFd captureSignals() {
  sigset_t set{};
  // All but the first two are how `halt`, `poweroff` and `reboot` ask init to act.
  for (int number : {SIGCHLD, SIGPIPE, SIGUSR1, SIGUSR2, SIGTERM}) sigaddset(&set, number);
  KJ_SYSCALL(sigprocmask(SIG_BLOCK, &set, nullptr));
  return kj::AutoCloseFd(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
}

}  // namespace

Agent::Agent() : signals(captureSignals()) {}

void Agent::run() {
  transport.awaitHost();
  std::vector<pollfd> entries;
  for (;;) {
    entries.clear();
    entries.push_back(
        {transport.fd(), static_cast<short>(outgoing.empty() ? POLLIN : POLLIN | POLLOUT), 0});
    if (!quiet) {
      entries.push_back({signals.get(), POLLIN, 0});
      for (const Command& command : commands) {
        command.addPollEntries(entries, outgoing.size() < LINK_BACKLOG_BYTES);
      }
    }
    if (poll(entries.data(), entries.size(), -1) < 0) continue;

    if (!quiet) {
      const pollfd* next = entries.data() + 2;
      for (Command& command : commands) {
        command.handlePollEntries(next);
        next += Command::PIPES;
      }
      if (entries[1].revents != 0) readSignals();
    }
    if ((entries[0].revents & ~POLLOUT) != 0) readLink();
    writeLink();
    commands.remove_if([](const Command& command) { return command.isFinished(); });
  }
}

void Agent::readLink() {
  // A serial port hands over one page at a time. Gathering them lets stdin move in large writes.
  constexpr ssize_t PORT_READ_BYTES = 4096;
  kj::ArrayPtr<char> space = incoming.space();
  size_t total = 0;
  ssize_t count = 0;
  do {
    count = read(transport.fd(), space.begin() + total, link::MAX_STREAM_FRAME_BYTES);
    total += std::max<ssize_t>(count, 0);
  } while (count == PORT_READ_BYTES && total < link::MAX_STREAM_FRAME_BYTES);
  KJ_REQUIRE(count > 0 || total > 0 || (count < 0 && errno == EAGAIN), "the host has gone");

  incoming.didRead(total);
  while (std::optional<link::Frame> frame = incoming.next()) handle(*frame);
}

void Agent::writeLink() {
  size_t written = 0;
  while (written < outgoing.size()) {
    ssize_t count = write(transport.fd(), &outgoing[written], outgoing.size() - written);
    if (count <= 0) break;
    written += count;
  }
  outgoing.erase(0, written);
}

void Agent::handle(const link::Frame& frame) {
  auto found = std::ranges::find_if(
      commands, [&frame](const Command& command) { return command.serves(frame.channel); });
  // A frame may cross its command's exit.
  Command* command = found != commands.end() ? &*found : nullptr;
  if (frame.kind != link::FrameKind::MESSAGE) {
    if (command != nullptr) command->addInput(frame.payload);
    return;
  }

  auto reader = frame.message();
  auto message = reader.getRoot<link::ToGuest>();
  switch (message.which()) {
    case link::ToGuest::HELLO:
      return greet(message.getHello());
    case link::ToGuest::SET_CLOCK:
      return setClock(message.getSetClock());
    case link::ToGuest::QUIESCE:
      return quiesce();
    case link::ToGuest::SPAWN:
      return commands.emplace_back(frame.channel, outgoing)
          .start(launcher.launch(message.getSpawn(), identity.hostname()));
    case link::ToGuest::SIGNAL:
      if (command != nullptr) command->signal(message.getSignal());
      return;
    case link::ToGuest::CLOSE_STDIN:
      if (command != nullptr) command->closeInput();
      return;
    case link::ToGuest::CREDIT:
      if (command != nullptr) command->addCredit(message.getCredit());
      return;
    case link::ToGuest::ABANDON:
      if (command != nullptr) command->unwatch();
      return;
  }
}

void Agent::greet(link::Hello::Reader hello) {
  if (hello.getSession() != session) {
    session = hello.getSession();
    for (Command& command : commands) command.unwatch();
    identity.take(hello);
  }
  quiet = false;
  link::appendMessage<link::ToHost>(outgoing, 0,
                                    [](link::ToHost::Builder message) { message.setReady(); });
}

void Agent::quiesce() {
  launcher.standBy();
  sync();  // Or every clone would write the same dirty pages back.
  link::appendMessage<link::ToHost>(outgoing, 0,
                                    [](link::ToHost::Builder message) { message.setQuiesced(); });
  for (writeLink(); !outgoing.empty(); writeLink()) {
    pollfd writable{transport.fd(), POLLOUT, 0};
    poll(&writable, 1, -1);
  }
  quiet = true;
  transport.awaitHost();
}

void Agent::readSignals() {
  signalfd_siginfo signal{};
  if (read(signals, &signal, sizeof signal) < 0 || signal.ssi_signo == SIGPIPE) return;
  if (signal.ssi_signo != SIGCHLD) reboot(RB_POWER_OFF);

  // The host hears of an exit before the kernel is set to cleaning up after it.
  for (siginfo_t ended{};
       waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid != 0;) {
    for (Command& command : commands) command.noteExit(ended);
    writeLink();
    waitpid(ended.si_pid, nullptr, 0);
  }
}

}  // namespace fcvm::guest
