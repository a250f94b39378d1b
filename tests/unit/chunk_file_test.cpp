// Memory to chunk files, and back into a sealed memfd.

#include <seccomp.h>
#include <sys/mman.h>

#include "memfd/loader.h"
#include "memfd/page_map.h"
#include "tests/unit/layers.h"

namespace fcvm::test {
namespace {

bool holdsExactly(int loaded, const Memory& memory) {
  return residentBytes(loaded) == memory.nonZeroBytes() && readAll(loaded) == memory.content;
}

TEST(ChunkFile, RootRoundTripsWithoutItsZeroPages) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    Memory memory(1 + dice.below(1200));
    memory.scribble(dice);
    Layer root(writeRoot, memory, memory.pickRuns(dice, 200));
    EXPECT_EQ(dataBytes(root.index()), memory.nonZeroBytes()) << "seed " << seed;
    EXPECT_TRUE(holdsExactly(loadSealedMemory(root.open()), memory)) << "seed " << seed;
  }
}

TEST(ChunkFile, DeltaReplacesAndZeroesPages) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    Memory memory(1 + dice.below(1200));
    memory.scribble(dice, 20);
    Layer root(writeRoot, memory);
    Layer delta(writeDelta, memory, memory.scribble(dice));
    EXPECT_TRUE(holdsExactly(loadSealedMemory(root.open(), delta.open()), memory))
        << "seed " << seed;
  }
}

TEST(ChunkFile, HoldsMoreChunksThanTheRingIsDeep) {
  Memory memory(70 * CHUNK_PAGES);
  for (Page page = 0; page < memory.pages; ++page) memory.put(page, text(page));
  Layer root(writeRoot, memory);
  EXPECT_EQ(root.index().getChunks().size(), 70U);
  EXPECT_TRUE(holdsExactly(loadSealedMemory(root.open()), memory));
}

TEST(ChunkFile, EmptyMemoryStoresNothingAndStaysSparse) {
  Memory memory(600);
  Layer root(writeRoot, memory, {{0, 600}});
  EXPECT_EQ(fileSize(root.file), 0U);
  EXPECT_EQ(residentBytes(memory.fd), 0U);
  EXPECT_TRUE(holdsExactly(loadSealedMemory(root.open()), memory));
}

TEST(ChunkFile, WorkingSetComesFirst) {
  Memory memory(100);
  for (Page page : {1, 50, 51, 99}) memory.put(page, "data");
  Layer root(writeRoot, memory, {{49, 3}});
  ASSERT_EQ(root.index().getWorkingChunks(), 1U);
  EXPECT_EQ(toRuns(root.index().getChunks()[0].getRuns()), (std::vector<PageRun>{{50, 2}}));
}

TEST(ChunkFile, AnyFlippedByteOrTruncationIsDamage) {
  Dice dice(1);
  Memory memory(300);
  memory.scribble(dice, 10);
  Layer root(writeRoot, memory);
  auto load = [&] { loadSealedMemory(root.open()); };
  for (int round = 0; round < 30; ++round) {
    uint64_t offset = dice.below(fileSize(root.file));
    root.flipByte(offset);
    EXPECT_EQ(failureOf(load).code, "snapshot_damaged") << "offset " << offset;
    root.flipByte(offset);
  }
  ASSERT_EQ(failureOf(load).code, "none");
  for (uint64_t size : {fileSize(root.file) - 1, fileSize(root.file) / 2, uint64_t{0}}) {
    resizeFile(root.file, size);
    EXPECT_EQ(failureOf(load).code, "snapshot_damaged") << "size " << size;
  }
  EXPECT_TRUE(mentions(failureOf(load), "layer.chunks"));
}

TEST(ChunkFile, AFailedWriteIsReported) {
  Memory memory(1);
  memory.put(0, "data");
  capnp::MallocMessageBuilder index;
  Fd unwritable = makeSealedMemfd("full", {});
  EXPECT_EQ(failureOf([&] {
              writeRoot(memory.fd, {}, unwritable, index.initRoot<stored::Layer>());
            }).code,
            "io_error");
}

TEST(Loader, SealsTheMemory) {
  Memory memory(4);
  memory.put(0, "data");
  Layer root(writeRoot, memory);
  Fd loaded = loadSealedMemory(root.open());
  EXPECT_EQ(pwrite(loaded, "x", 1, 0), -1);
  EXPECT_EQ(ftruncate(loaded, 0), -1);
  EXPECT_EQ(ftruncate(loaded, 8 * PAGE_BYTES), -1);
  EXPECT_EQ(fallocate(loaded, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE_BYTES), -1);
  EXPECT_EQ(mmap(nullptr, PAGE_BYTES, PROT_WRITE, MAP_SHARED, loaded, 0), MAP_FAILED);
}

TEST(Loader, StopsWhenCancelled) {
  Memory memory(4);
  memory.put(0, "data");
  Layer root(writeRoot, memory);
  std::stop_source stop;
  stop.request_stop();
  EXPECT_TRUE(
      mentions(failureOf([&] { loadSealedMemory(root.open(), {}, stop.get_token()); }), "cancel"));
}

bool roundTripsWithoutIoUring() {
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(io_uring_setup), 0);
  if (seccomp_load(filter) != 0 || Ring(2).isAsynchronous()) return false;
  Dice dice(1);
  Memory memory(3000);
  memory.scribble(dice, 5);
  Layer root(writeRoot, memory);
  return holdsExactly(loadSealedMemory(root.open()), memory);
}

TEST(LoaderDeathTest, WorksWhereIoUringIsDenied) {
  EXPECT_EXIT(_exit(roundTripsWithoutIoUring() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(PageMap, HolesEndAtDataAtPageTablesAndAtTheLastPage) {
  Memory memory(600);
  memory.put(10, "data");
  Layer root(writeRoot, memory);
  PageMap map(PageMap::create(root.index()));
  EXPECT_TRUE(map.holdsData(10));
  EXPECT_EQ(map.holeAround(3), (PageRun{0, 10}));
  EXPECT_EQ(map.holeAround(11), (PageRun{11, 501}));
  EXPECT_EQ(map.holeAround(599), (PageRun{512, 88}));
}

}  // namespace
}  // namespace fcvm::test
