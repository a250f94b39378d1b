#pragma once

#include <thread>

#include "common/files.h"

namespace fcvm::bench {

// The simplest handler for Firecracker's Uffd back end: it copies each page that faults from the
// memory file. It ends when Firecracker does.
class CopyingHandler {
 public:
  CopyingHandler(const Path& socket, int memory);
  ~CopyingHandler();

 private:
  Fd listener;
  std::jthread thread;
};

}  // namespace fcvm::bench
