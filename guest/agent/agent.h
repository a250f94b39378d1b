#pragma once

#include <list>

#include "guest/agent/command.h"
#include "guest/agent/identity.h"
#include "guest/agent/transport.h"

namespace fcvm::guest {

// The guest's end of the link, and its init. One thread and a plain poll() loop: under emulation a
// new fork translates every instruction on its way to the first command, so that way is kept short.
class Agent {
 public:
  Agent();
  [[noreturn]] void run();

 private:
  void readLink();
  void writeLink();
  void handle(const link::Frame& frame);
  void greet(link::Hello::Reader hello);
  void quiesce();
  void readSignals();

  Transport transport;
  Identity identity;
  Launcher launcher;
  kj::AutoCloseFd signals;
  link::FrameReader incoming{link::MAX_SPAWN_BYTES};
  std::string outgoing;
  uint64_t session = 0;
  // From `quiesce` until `hello`, the agent attends to nothing but the link.
  bool quiet = true;
  std::list<Command> commands;
};

}  // namespace fcvm::guest
