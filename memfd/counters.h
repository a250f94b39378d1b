#pragma once

#include <atomic>

#include "memfd/pages.h"
#include "memfd/shared_region.h"

namespace fcvm {

struct PagerCounters {
  std::atomic<uint64_t> faults;
  std::atomic<uint64_t> zeroPages;
  std::atomic<uint64_t> copiedPages;
  std::atomic<uint64_t> premappedPages;
};

// One set of counters that many processes add to, with no message passed.
class SharedCounters {
 public:
  static Fd create() { return makeMemfd("fcvm-counters", PAGE_BYTES); }

  explicit SharedCounters(int fd) : region(fd, SharedRegion::READ_WRITE) {}
  PagerCounters& get() const { return *reinterpret_cast<PagerCounters*>(region.bytes().begin()); }

 private:
  SharedRegion region;
};

}  // namespace fcvm
