#pragma once

#include <kj/io.h>
#include <poll.h>

#include <csignal>
#include <vector>

#include "guest/agent/launch.h"
#include "guest/frame.h"

namespace fcvm::guest {

// One spawned program and its pipes. It lasts as long as anything holds those pipes, because the
// program's own children may outlive it, and must not die of writing to them.
class Command {
 public:
  // Frames for the host are appended to `out`.
  Command(uint32_t channel, std::string& out) : channel(channel), out(out) {}

  void start(std::variant<Started, StartError> result);

  bool serves(uint32_t wanted) const { return watched && channel == wanted; }
  void signal(int number) const;
  void addInput(std::string_view bytes);
  void closeInput();
  void addCredit(uint32_t amount) { credit += amount; }
  // Lets it run on with nobody listening.
  void unwatch();

  // Ignores other processes than its own.
  void noteExit(const siginfo_t& child);

  // Appends PIPES entries. `linkHasRoom` is false while the host is not taking frames.
  void addPollEntries(std::vector<pollfd>& entries, bool linkHasRoom) const;
  void handlePollEntries(const pollfd* entries);
  bool isFinished() const;

  static constexpr size_t PIPES = 3;

 private:
  struct Output {
    link::FrameKind kind;
    kj::AutoCloseFd pipe = {};
    size_t owed = 0;  // What the pipe held when the process ended, and the host has yet to get.
  };

  bool wantsOutput(const Output& output, bool linkHasRoom) const;
  void readOutput(Output& output);
  void writeInput();
  void reportExitOnceDrained();

  uint32_t channel;
  std::string& out;
  bool watched = true;
  pid_t pid = 0;
  std::optional<int> waitStatus;
  uint32_t credit = link::WINDOW;
  std::array<Output, 2> outputs = {{{link::FrameKind::STDOUT}, {link::FrameKind::STDERR}}};
  kj::AutoCloseFd input;
  std::string pendingInput;
  bool inputClosed = false;
};

}  // namespace fcvm::guest
