#include "guest/agent/command.h"

#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <utility>

namespace fcvm::guest {
namespace {

constexpr size_t MAX_START_ERROR_BYTES = 1024;

// Whether the kernel has killed anything for want of memory since this was last asked.
bool sawOutOfMemoryKill() {
  static unsigned long known = 0;
  FILE* counters = std::fopen("/proc/vmstat", "re");
  if (counters == nullptr) return false;
  unsigned long kills = known;
  std::array<char, 128> line{};
  while (std::fgets(line.data(), line.size(), counters) != nullptr &&
         std::sscanf(line.data(), "oom_kill %lu", &kills) != 1) {
  }
  std::fclose(counters);
  return std::exchange(known, kills) != kills;
}

}  // namespace

void Command::start(std::variant<Started, StartError> result) {
  if (auto* problem = std::get_if<StartError>(&result)) {
    link::appendMessage<link::ToHost>(out, channel, [&](link::ToHost::Builder message) {
      auto exit = message.initExited();
      exit.setStatus(problem->status);
      exit.setStartError(problem->message.substr(0, MAX_START_ERROR_BYTES));
    });
    unwatch();
  } else {
    auto& started = std::get<Started>(result);
    pid = started.pid;
    input = kj::mv(started.pipes[STDIN_FILENO]);
    outputs[0].pipe = kj::mv(started.pipes[STDOUT_FILENO]);
    outputs[1].pipe = kj::mv(started.pipes[STDERR_FILENO]);
  }
}

void Command::signal(int number) const {
  if (!waitStatus) kill(-pid, number);
}

void Command::addInput(std::string_view bytes) {
  pendingInput.append(bytes);
  writeInput();
}

void Command::closeInput() {
  inputClosed = true;
  writeInput();
}

void Command::unwatch() {
  watched = false;
  input = nullptr;
  pendingInput = {};
}

void Command::writeInput() {
  size_t taken = pendingInput.size();  // With nobody to read it, input is dropped.
  if (input.get() >= 0 && taken > 0) {
    ssize_t count = write(input, pendingInput.data(), taken);
    if (count >= 0) {
      taken = count;
    } else if (errno == EAGAIN) {
      taken = 0;
    } else {
      input = nullptr;
    }
  }
  if (taken > 0) {
    pendingInput.erase(0, taken);
    link::appendMessage<link::ToHost>(
        out, channel, [taken](link::ToHost::Builder message) { message.setCredit(taken); });
  }
  if (inputClosed && pendingInput.empty()) input = nullptr;
}

void Command::noteExit(const siginfo_t& child) {
  if (child.si_pid != pid || waitStatus) return;
  waitStatus = child.si_code == CLD_EXITED ? W_EXITCODE(child.si_status, 0) : child.si_status;
  for (Output& output : outputs) {
    int held = 0;
    if (output.pipe.get() >= 0 && ioctl(output.pipe, FIONREAD, &held) == 0) output.owed = held;
  }
  reportExitOnceDrained();
}

void Command::reportExitOnceDrained() {
  if (!watched || !waitStatus || outputs[0].owed > 0 || outputs[1].owed > 0) return;
  int status = *waitStatus;
  link::appendMessage<link::ToHost>(out, channel, [status](link::ToHost::Builder message) {
    auto exit = message.initExited();
    if (WIFSIGNALED(status)) {
      exit.setSignal(WTERMSIG(status));
    } else {
      exit.setStatus(WEXITSTATUS(status));
    }
    // A shell passes on its child's death as a status.
    bool killed = exit.getSignal() == SIGKILL || exit.getStatus() == 128 + SIGKILL;
    exit.setOutOfMemory(killed && sawOutOfMemoryKill());
  });
  unwatch();
}

bool Command::wantsOutput(const Output& output, bool linkHasRoom) const {
  if (!watched) return true;
  return linkHasRoom && credit > link::FRAME_COST && (!waitStatus || output.owed > 0);
}

void Command::readOutput(Output& output) {
  static std::array<char, link::MAX_STREAM_FRAME_BYTES> buffer;
  if (!wantsOutput(output, true)) return;
  size_t limit =
      watched ? std::min<size_t>(buffer.size(), credit - link::FRAME_COST) : buffer.size();
  ssize_t count = read(output.pipe, buffer.data(), limit);
  if (count <= 0) {
    output.pipe = nullptr;
    output.owed = 0;
  } else if (watched) {
    link::appendFrame(out, output.kind, channel, {buffer.data(), static_cast<size_t>(count)});
    credit -= count + link::FRAME_COST;
    output.owed -= std::min<size_t>(output.owed, count);
  }
  reportExitOnceDrained();
}

void Command::addPollEntries(std::vector<pollfd>& entries, bool linkHasRoom) const {
  for (const Output& output : outputs) {
    entries.push_back({wantsOutput(output, linkHasRoom) ? output.pipe.get() : -1, POLLIN, 0});
  }
  entries.push_back({pendingInput.empty() ? -1 : input.get(), POLLOUT, 0});
}

void Command::handlePollEntries(const pollfd* entries) {
  for (size_t index = 0; index < outputs.size(); ++index) {
    if ((entries[index].revents & POLLIN) != 0) {
      readOutput(outputs[index]);
    } else if (entries[index].revents != 0) {
      outputs[index].pipe = nullptr;
    }
  }
  if (entries[outputs.size()].revents != 0) writeInput();
}

bool Command::isFinished() const {
  return !watched && outputs[0].pipe.get() < 0 && outputs[1].pipe.get() < 0;
}

}  // namespace fcvm::guest
