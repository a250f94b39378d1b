#pragma once

#include <kj/async-io.h>

#include <string>

#include "common/files.h"

namespace fcvm {

// Gathers what is written during one burst of events into one system call, so that the peer
// wakes once. A failed write discards the rest: the reading side reports the broken stream.
class WriteQueue {
 public:
  explicit WriteQueue(kj::AsyncOutputStream& stream) : stream(stream) {}

  // Append to the result.
  std::string& tail();
  size_t backlog() const { return waiting.size() + writing.size(); }
  kj::Promise<void> whenFlushed();

 private:
  kj::Promise<void> flush();

  kj::AsyncOutputStream& stream;
  std::string waiting;
  std::string writing;
  bool flushing = false;
  kj::ForkedPromise<void> flushed = nullptr;
};

}  // namespace fcvm
