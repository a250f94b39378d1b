#pragma once
// The ways in which a pager can answer a fault. All their methods run on the pager's thread.

#include <memory>

#include "memfd/chunk_file.h"
#include "memfd/mapping.h"

namespace fcvm {

class PageSource {
 public:
  virtual ~PageSource() noexcept(false) = default;

  // Work that can be done while the mapping does not exist yet.
  virtual void prepare() {}
  // Fills in the pages that are about to be wanted.
  virtual void prefill(Mapping& /*mapping*/) {}
  virtual void serve(Mapping& mapping, Page page) = 0;
};

// For a mapping of the complete, shared memfd. Only its holes fault, and answering them here keeps
// zero pages out of it.
std::unique_ptr<PageSource> warmSource(int pageMap, stored::Layer::Reader root);

// For a mapping of an empty memfd, while the shared one is still loading.
std::unique_ptr<PageSource> lazySource(int pageMap, ChunkFile root);

// For a mapping of an empty memfd. Copies single pages from the file `memory`, and so learns the
// working set. Read `touched` once the pager is gone.
std::unique_ptr<PageSource> recordingSource(int memory, std::vector<Page>& touched);

}  // namespace fcvm
