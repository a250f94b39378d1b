#pragma once

#include <cstdint>
#include <vector>

namespace fcvm {

constexpr uint64_t PAGE_BYTES = 4096;

// A page's index within one guest's memory.
using Page = uint32_t;

struct PageRun {
  Page first = 0;
  uint32_t count = 0;

  Page end() const { return first + count; }
  uint64_t offset() const { return first * PAGE_BYTES; }
  uint64_t bytes() const { return count * PAGE_BYTES; }
  bool operator==(const PageRun&) const = default;
};

// Extends the last run if `page` follows it, and starts a new one otherwise.
inline void appendPage(std::vector<PageRun>& runs, Page page) {
  if (!runs.empty() && runs.back().end() == page) {
    ++runs.back().count;
  } else {
    runs.push_back({page, 1});
  }
}

}  // namespace fcvm
