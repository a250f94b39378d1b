#include "memfd/page_source.h"

#include <kj/debug.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "memfd/page_map.h"

namespace fcvm {
namespace {

// What the two sources for forks share: zero pages, answered a whole hole at a time.
class RootSource : public PageSource {
 public:
  RootSource(int pageMap, stored::Layer::Reader root) : map(pageMap), root(root) {}

  void prepare() override {
    for (PageRun run : toRuns(root.getWorkingSet())) {
      for (Page page = run.first; page < run.end(); ++page) {
        if (map.holdsData(page)) {
          appendPage(workingData, page);
        } else if (workingHoles.empty() || workingHoles.back().end() <= page) {
          workingHoles.push_back(map.holeAround(page));
        }
      }
    }
  }

  void prefill(Mapping& mapping) final {
    for (PageRun hole : workingHoles) mapping.zero(hole);
    prefillData(mapping, workingData);
  }

  void serve(Mapping& mapping, Page page) final {
    if (map.holdsData(page)) {
      serveData(mapping, page);
    } else {
      mapping.zero(map.holeAround(page));
    }
  }

 private:
  virtual void prefillData(Mapping& mapping, std::span<const PageRun> runs) = 0;
  virtual void serveData(Mapping& mapping, Page page) = 0;

  PageMap map;
  stored::Layer::Reader root;
  std::vector<PageRun> workingData;
  std::vector<PageRun> workingHoles;
};

class WarmSource final : public RootSource {
 public:
  using RootSource::RootSource;

 private:
  void prefillData(Mapping& mapping, std::span<const PageRun> runs) override {
    for (PageRun run : runs) mapping.premap(run);
  }
  void serveData(Mapping& /*mapping*/, Page page) override {
    KJ_FAIL_REQUIRE("the shared memory lacks a page", page);
  }
};

class LazySource final : public RootSource {
 public:
  LazySource(int pageMap, ChunkFile root) : RootSource(pageMap, root.index), reader(kj::mv(root)) {}

  void prepare() override {
    reader.read(0, reader.index().getWorkingChunks(), [this](PageRun run, Bytes data) {
      prefetched.emplace_back(run, kj::heapArray(data));
    });
    RootSource::prepare();
    uint32_t number = 0;
    for (auto chunk : reader.index().getChunks()) {
      for (auto run : chunk.getRuns()) places.push_back({run.getFirst(), number});
      ++number;
    }
    std::ranges::sort(places, {}, &Place::first);
  }

 private:
  struct Place {
    Page first;
    uint32_t chunk;
  };

  void prefillData(Mapping& mapping, std::span<const PageRun> /*runs*/) override {
    for (auto& [run, data] : prefetched) mapping.copy(run, data);
    prefetched.clear();
    malloc_trim(0);
  }

  void serveData(Mapping& mapping, Page page) override {
    uint32_t chunk = std::prev(std::ranges::upper_bound(places, page, {}, &Place::first))->chunk;
    reader.read(chunk, chunk + 1, [&](PageRun run, Bytes data) { mapping.copy(run, data); });
  }

  ChunkReader reader;
  std::vector<Place> places;
  std::vector<std::pair<PageRun, kj::Array<kj::byte>>> prefetched;
};

class RecordingSource final : public PageSource {
 public:
  RecordingSource(int memory, std::vector<Page>& touched) : memory(memory), touched(touched) {}

  void serve(Mapping& mapping, Page page) override {
    PageRun run{page, 1};
    std::array<kj::byte, PAGE_BYTES> data;
    KJ_SYSCALL(pread(memory, data.data(), data.size(), run.offset()));
    mapping.copy(run, {data.data(), data.size()});
    touched.push_back(page);
  }

 private:
  int memory;
  std::vector<Page>& touched;
};

}  // namespace

std::unique_ptr<PageSource> warmSource(int pageMap, stored::Layer::Reader root) {
  return std::make_unique<WarmSource>(pageMap, root);
}

std::unique_ptr<PageSource> lazySource(int pageMap, ChunkFile root) {
  return std::make_unique<LazySource>(pageMap, kj::mv(root));
}

std::unique_ptr<PageSource> recordingSource(int memory, std::vector<Page>& touched) {
  return std::make_unique<RecordingSource>(memory, touched);
}

}  // namespace fcvm
