#include "memfd/loader.h"

#include <kj/debug.h>
#include <sys/stat.h>

namespace fcvm {

void loadLayer(ChunkFile layer, int memory, const std::stop_token& stop) {
  ChunkReader reader(kj::mv(layer));
  reader.readAll([&](PageRun run, Bytes data) {
    KJ_REQUIRE(!stop.stop_requested(), "the load was cancelled");
    writeAllAt(memory, data, run.offset());
  });
  for (PageRun run : toRuns(reader.index().getZeroed())) {
    KJ_SYSCALL(
        fallocate(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, run.offset(), run.bytes()));
  }
}

Fd loadSealedMemory(ChunkFile root, std::optional<ChunkFile> delta, const std::stop_token& stop) {
  Fd memory = makeMemfd("fcvm-memory", root.index.getPages() * PAGE_BYTES);
  loadLayer(kj::mv(root), memory, stop);
  if (delta) loadLayer(kj::mv(*delta), memory, stop);
  sealMemfd(memory);
  return memory;
}

uint64_t residentBytes(int memory) {
  struct stat status {};
  KJ_SYSCALL(fstat(memory, &status));
  return status.st_blocks * uint64_t{S_BLKSIZE};
}

}  // namespace fcvm
