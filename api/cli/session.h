#pragma once

#include <cstdio>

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

  template <typename Promise>
  auto wait(Promise&& promise) {
    return promise.wait(io.waitScope);
  }
};

}  // namespace fcvm::cli
