#pragma once
// Random guest memories, and the layers that store them.

#include <capnp/message.h>
#include <unistd.h>

#include "memfd/chunk_file.h"
#include "tests/unit/support.h"

namespace fcvm::test {

// A memfd, and a plain copy of what it should read as.
struct Memory {
  explicit Memory(uint32_t pages)
      : pages(pages), content(pages * PAGE_BYTES, '\0'), fd(makeMemfd("source", content.size())) {}

  // Zeros are written too, so not every zero page is a hole.
  void put(Page page, std::string data) {
    data.resize(PAGE_BYTES);
    content.replace(page * PAGE_BYTES, PAGE_BYTES, data);
    writeAllAt(fd, asBytes(data), page * PAGE_BYTES);
  }

  std::vector<PageRun> pickRuns(Dice& dice, uint32_t longestGap) const {
    std::vector<PageRun> runs;
    for (Page page = dice.below(std::min(pages, longestGap)); page < pages;) {
      runs.push_back({page, std::min(1 + dice.below(40), pages - page)});
      page = runs.back().end() + dice.below(longestGap);
    }
    return runs;
  }

  // Fills random runs with zeros, noise, and pages in which only the last byte is set.
  std::vector<PageRun> scribble(Dice& dice, uint32_t longestGap = 100) {
    std::vector<PageRun> runs = pickRuns(dice, longestGap);
    for (PageRun run : runs) {
      for (Page page = run.first; page < run.end(); ++page) {
        uint32_t kind = dice.below(8);
        if (kind < 2) {
          put(page, "");
        } else if (kind == 2) {
          put(page, std::string(PAGE_BYTES - 1, '\0') + 'x');
        } else {
          put(page, dice.bytes(kind == 3 ? PAGE_BYTES : 16));
        }
      }
    }
    return runs;
  }

  uint64_t nonZeroBytes() const {
    uint64_t bytes = 0;
    for (size_t at = 0; at < content.size(); at += PAGE_BYTES) {
      if (!isZero(asBytes(content).slice(at, at + PAGE_BYTES))) bytes += PAGE_BYTES;
    }
    return bytes;
  }

  uint32_t pages;
  std::string content;
  Fd fd;
};

struct Layer {
  using Writer = decltype(writeRoot);

  Layer(Writer write, const Memory& memory, const std::vector<PageRun>& runs = {}) {
    write(memory.fd, runs, file, message.initRoot<stored::Layer>());
  }

  stored::Layer::Reader index() { return message.getRoot<stored::Layer>().asReader(); }
  ChunkFile open() { return {Fd(dup(file)), index(), "layer.chunks"}; }
  void flipByte(uint64_t offset) const {
    char byte = 0;
    ASSERT_EQ(pread(file, &byte, 1, static_cast<off_t>(offset)), 1);
    writeAllAt(file, asBytes(std::string(1, static_cast<char>(byte ^ 1))), offset);
  }

  Fd file = makeMemfd("layer");
  capnp::MallocMessageBuilder message;
};

}  // namespace fcvm::test
