#pragma once

#include <sys/types.h>

#include <array>
#include <string>
#include <variant>

#include "guest/link.capnp.h"

namespace fcvm::guest {

// The agent's own limit, and the one to which a command may raise its own.
constexpr unsigned long MAX_OPEN_FILES = 524288;

struct StartError {
  uint8_t status;
  std::string message;
};

// Starts a program as the leader of a new session, on the given stdin, stdout and stderr.
std::variant<pid_t, StartError> launch(link::Spawn::Reader spawn, const std::string& hostname,
                                       const std::array<int, 3>& stdio);

}  // namespace fcvm::guest
