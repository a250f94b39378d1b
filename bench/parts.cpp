// Google Benchmark for the parts of a fork that need no guest.

#include <benchmark/benchmark.h>
#include <kj/async-io.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <random>

#include "common/home.h"
#include "common/units.h"
#include "guest/frame.h"
#include "memfd/loader.h"
#include "memfd/page_map.h"
#include "memfd/pager.h"
#include "snapshotter/vmm/host.h"
#include "snapshotter/vmm/jail.h"

namespace fcvm {
namespace {

constexpr uint64_t MEMORY_BYTES = 128 * MIB;
constexpr uint64_t DATA_BYTES = MEMORY_BYTES / 2;

// A root whose first half holds data that compresses about as a guest's does, and the rest zeros.
struct Sample {
  Sample() {
    std::mt19937_64 random(1);
    std::vector<uint64_t> words(DATA_BYTES / sizeof(uint64_t));
    for (size_t index = 0; index < words.size(); ++index)
      words[index] = index % 16 < 5 ? random() : 1;
    writeAll(memory, kj::arrayPtr(words.data(), words.size()).asBytes());
    writeRoot(memory, {}, file, message.initRoot<stored::Layer>());
    pageMap = PageMap::create(index());
  }

  stored::Layer::Reader index() { return message.getRoot<stored::Layer>(); }
  ChunkFile root() { return {openFile(pathOfFd(file)), index(), "the sample"}; }

  Fd memory = makeMemfd("sample", MEMORY_BYTES);
  Fd file = makeMemfd("sample-chunks");
  capnp::MallocMessageBuilder message;
  Fd pageMap;
};

void storeRoot(benchmark::State& state) {
  Sample sample;
  while (state.KeepRunning()) {
    capnp::MallocMessageBuilder message;
    writeRoot(sample.memory, {}, makeMemfd("chunks"), message.initRoot<stored::Layer>());
  }
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(DATA_BYTES));
}

void loadRoot(benchmark::State& state) {
  Sample sample;
  while (state.KeepRunning()) loadSealedMemory(sample.root());
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(DATA_BYTES));
}

enum Touch { WRITE_HOLES_UNPAGED, WRITE_HOLES_PAGED, WRITE_DATA_LAZILY };

// Writes to each page of one half of a fork's memory.
void touchPages(benchmark::State& state, Touch touch) {
  Fd device(open("/dev/userfaultfd", O_RDWR | O_CLOEXEC));
  if (device.get() < 0) return state.SkipWithError("no access to /dev/userfaultfd");
  kj::AsyncIoContext io = kj::setupAsyncIo();
  Sample sample;
  PagerCounters counters{};
  while (state.KeepRunning()) {
    state.PauseTiming();
    bool lazy = touch == WRITE_DATA_LAZILY;
    Fd memory = lazy ? makeMemfd("empty", MEMORY_BYTES) : loadSealedMemory(sample.root());
    auto* bytes = static_cast<char*>(
        mmap(nullptr, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE, memory, 0));
    Pager pager(lazy ? lazySource(sample.pageMap, sample.root())
                     : warmSource(sample.pageMap, sample.index()));
    if (touch != WRITE_HOLES_UNPAGED) {
      pager.attach(
          std::make_unique<Mapping>(Fd(ioctl(device, USERFAULTFD_IOC_NEW, O_CLOEXEC | O_NONBLOCK)),
                                    readAll(openFile("/proc/self/maps")), memory, counters));
    }
    state.ResumeTiming();
    char* half = bytes + (lazy ? 0 : DATA_BYTES);
    for (uint64_t offset = 0; offset < DATA_BYTES; offset += PAGE_BYTES) half[offset] = 1;
    benchmark::ClobberMemory();
    state.PauseTiming();
    munmap(bytes, MEMORY_BYTES);
    state.ResumeTiming();
  }
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(DATA_BYTES));
}

// From clone to the exit of a small static program in the VMM's place.
void launchProcess(benchmark::State& state, bool jailed) {
  capnp::MallocMessageBuilder message;
  message.setRoot(*probeHost({.jail = jailed}));
  auto host = message.getRoot<Host>();
  std::string program = installedFile("../busybox").lexically_normal();
  std::vector<std::string> paths = {program};
  for (auto path : host.getJailPaths()) paths.emplace_back(path.cStr());
  auto list = host.initJailPaths(paths.size());
  for (unsigned index = 0; index < paths.size(); ++index) list.set(index, paths[index]);
  while (state.KeepRunning()) {
    if (!launch({.host = host, .argv = {program, "true"}, .fds = {}}).process.wait().succeeded()) {
      return state.SkipWithError("the program failed");
    }
  }
}

void frameMessage(benchmark::State& state) {
  link::FrameReader reader(link::MAX_STREAM_FRAME_BYTES);
  std::string bytes;
  while (state.KeepRunning()) {
    bytes.clear();
    link::appendMessage<link::ToHost>(bytes, 1,
                                      [](auto message) { message.initExited().setStatus(1); });
    reader.didRead(bytes.copy(reader.space().begin(), bytes.size()));
    auto message = reader.next()->message();
    benchmark::DoNotOptimize(message.getRoot<link::ToHost>().getExited().getStatus());
  }
}

BENCHMARK(storeRoot)->Unit(benchmark::kMillisecond)->UseRealTime();
BENCHMARK(loadRoot)->Unit(benchmark::kMillisecond)->UseRealTime();
BENCHMARK_CAPTURE(touchPages, holesUnpaged, WRITE_HOLES_UNPAGED)
    ->Unit(benchmark::kMillisecond)
    ->UseRealTime();
BENCHMARK_CAPTURE(touchPages, holesPaged, WRITE_HOLES_PAGED)
    ->Unit(benchmark::kMillisecond)
    ->UseRealTime();
BENCHMARK_CAPTURE(touchPages, dataLazily, WRITE_DATA_LAZILY)
    ->Unit(benchmark::kMillisecond)
    ->UseRealTime();
BENCHMARK_CAPTURE(launchProcess, plain, false)->Unit(benchmark::kMillisecond)->UseRealTime();
BENCHMARK_CAPTURE(launchProcess, jailed, true)->Unit(benchmark::kMillisecond)->UseRealTime();
BENCHMARK(frameMessage);

}  // namespace
}  // namespace fcvm

BENCHMARK_MAIN();
