#pragma once

#include "api/cli/session.h"

namespace fcvm::cli {

// Runs a command with this process's streams and signals as its own, and then ends this process
// with the command's status. Until `forkReady` resolves, signals have their usual effect.
[[noreturn]] void attach(Session& session, rpc::Fork::Client fork, kj::Promise<void> forkReady,
                         rpc::Command::Reader command, bool passStdin);

}  // namespace fcvm::cli
