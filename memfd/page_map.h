#pragma once

#include "memfd/layer.capnp.h"
#include "memfd/pages.h"
#include "memfd/shared_region.h"

namespace fcvm {

// Which pages of a root hold data. It is made once, as a sealed memfd that every pager maps.
class PageMap {
 public:
  static Fd create(stored::Layer::Reader root);

  explicit PageMap(int fd) : region(fd, SharedRegion::READ_ONLY) {}

  bool holdsData(Page page) const;
  // The zero pages around the zero page `page`, within its aligned 2 MiB: one page table's worth.
  PageRun holeAround(Page page) const;

 private:
  SharedRegion region;
};

}  // namespace fcvm
