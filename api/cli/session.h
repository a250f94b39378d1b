#pragma once

#include <strings.h>

#include <cstdio>
#include <cstdlib>

#include "api/client.h"

namespace fcvm::cli {

inline void complain(const std::string& line) {
  std::fprintf(stderr, "fcvm-pool: %s\n", line.c_str());
}

// An event loop and a connection to the daemon.
struct Session {
  kj::AsyncIoContext io = kj::setupAsyncIo();
  Client client{io, Home::fromEnvironment()};
  rpc::Pool::Client& pool = client.pool();

  // The variable is read by a daemon as it starts, and one that was running must not ignore it.
  void requireForcedVmm() {
    const char* forced = std::getenv("FCVM_POOL_VMM");
    if (forced == nullptr || *forced == '\0' || strcasecmp(forced, "auto") == 0) return;
    auto reply = pool.statsRequest().send().wait(io.waitScope);
    auto inUse = reply.getStats().getVmm();
    if (inUse.size() == 0 || strcasecmp(forced, inUse.cStr()) == 0) return;
    fail(code::VMM_UNAVAILABLE, "FCVM_POOL_VMM is ", printable(forced),
         ", but the running daemon uses ", inUse,
         "; end it with `fcvm-pool stop`, or use another FCVM_POOL_HOME");
  }

  template <typename Promise>
  auto wait(Promise&& promise) {
    return promise.wait(io.waitScope);
  }
};

}  // namespace fcvm::cli
