// Runs inside a guest, to do what busybox cannot.

#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "guest/frame.h"

namespace {

using fcvm::link::FrameKind;

void printRandom() {
  std::array<uint64_t, 2> words{};
  if (getrandom(words.data(), sizeof words, 0) != sizeof words) err(1, "getrandom");
  std::printf("%016lx%016lx\n", words[0], words[1]);
}

// Fills fresh memory and reads it back. Prints how many of its pages lie above 3 GiB.
void checkHighMemory() {
  constexpr size_t PAGE_BYTES = 4096;
  constexpr size_t BYTES = 4 << 20;
  constexpr uint64_t FRAME_MASK = (uint64_t{1} << 55) - 1;
  void* memory = mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) err(1, "mmap");
  auto* words = static_cast<volatile uint64_t*>(memory);
  for (size_t index = 0; index < BYTES / sizeof *words; ++index) words[index] = ~index;
  for (size_t index = 0; index < BYTES / sizeof *words; ++index) {
    if (words[index] != ~index) errx(1, "word %zu changed", index);
  }

  std::array<uint64_t, BYTES / PAGE_BYTES> entries{};
  auto first = static_cast<off_t>(reinterpret_cast<uintptr_t>(memory) / PAGE_BYTES * 8);
  if (pread(open("/proc/self/pagemap", O_RDONLY), entries.data(), sizeof entries, first) < 0) {
    err(1, "pagemap");
  }
  int high = 0;
  for (uint64_t entry : entries) high += (entry & FRAME_MASK) * PAGE_BYTES >= 3ULL << 30 ? 1 : 0;
  std::printf("%d\n", high);
}

// The agent's serial port, or its one connected socket.
int takeLink() {
  long agent = syscall(SYS_pidfd_open, 1, 0);
  for (int theirs = 0; theirs < 64; ++theirs) {
    int fd = static_cast<int>(syscall(SYS_pidfd_getfd, agent, theirs, 0));
    std::array<char, 64> target{};
    if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target.data(), 63) < 0) continue;
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    if (std::string_view(target.data()).starts_with("/dev/vport") ||
        getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0) {
      return fd;
    }
  }
  errx(1, "the agent has no link");
}

std::string badFrame(std::string_view fault) {
  // This program must be its fork's first command.
  constexpr uint32_t OWN_CHANNEL = 1;
  std::string frame;
  auto append = [&frame](FrameKind kind, uint32_t channel, size_t bytes) {
    fcvm::link::appendFrame(frame, kind, channel, std::string(bytes, '\xf7'));
  };
  if (fault == "malformed") append(FrameKind::MESSAGE, OWN_CHANNEL, 64);
  if (fault == "oversized") append(FrameKind::STDOUT, OWN_CHANNEL, (16 << 20) - 8);
  if (fault == "endless") append(FrameKind::STDOUT, OWN_CHANNEL, 32 << 10);
  if (fault == "stray") append(FrameKind::STDOUT, 12345, 8);
  if (frame.empty()) errx(2, "no such fault");
  return frame;
}

[[noreturn]] void sendForever(const std::string& frame) {
  pollfd link{takeLink(), POLLOUT, 0};
  for (size_t sent = 0;; sent %= frame.size()) {
    poll(&link, 1, -1);
    sent += std::max<ssize_t>(write(link.fd, &frame[sent], frame.size() - sent), 0);
  }
}

[[noreturn]] void freezeAgent() {
  if (ptrace(PTRACE_SEIZE, 1, nullptr, nullptr) < 0 ||
      ptrace(PTRACE_INTERRUPT, 1, nullptr, nullptr) < 0) {
    err(1, "ptrace");
  }
  for (;;) pause();
}

}  // namespace

int main(int argc, char** argv) {
  std::string_view action = argc > 1 ? argv[1] : "";
  if (action == "freeze-agent") freezeAgent();
  if (action == "send" && argc > 2) sendForever(badFrame(argv[2]));
  if (action == "getrandom") {
    printRandom();
  } else if (action == "high-memory") {
    checkHighMemory();
  } else {
    errx(2, "no such action");
  }
}
