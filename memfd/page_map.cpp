#include "memfd/page_map.h"

namespace fcvm {
namespace {

constexpr uint32_t WINDOW_PAGES = 512;

}  // namespace

Fd PageMap::create(stored::Layer::Reader root) {
  // Bits past the last page are set, so that no hole reaches beyond the memory.
  std::vector<kj::byte> bits((root.getPages() / WINDOW_PAGES + 1) * WINDOW_PAGES / 8);
  auto set = [&bits](uint64_t first, uint64_t end) {
    for (uint64_t page = first; page < end; ++page) bits.at(page / 8) |= 1U << (page % 8);
  };
  for (auto chunk : root.getChunks()) {
    for (auto run : chunk.getRuns()) set(run.getFirst(), run.getFirst() + run.getCount());
  }
  set(root.getPages(), bits.size() * 8);
  return makeSealedMemfd("fcvm-page-map", {bits.data(), bits.size()});
}

bool PageMap::holdsData(Page page) const {
  return (region.bytes()[page / 8] & (1U << (page % 8))) != 0;
}

PageRun PageMap::holeAround(Page page) const {
  Page windowStart = page - page % WINDOW_PAGES;
  Page first = page;
  Page end = page + 1;
  while (first > windowStart && !holdsData(first - 1)) --first;
  while (end < windowStart + WINDOW_PAGES && !holdsData(end)) ++end;
  return {first, end - first};
}

}  // namespace fcvm
