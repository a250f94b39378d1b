#include "bench/copying_handler.h"

#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/sockets.h"
#include "memfd/pages.h"
#include "memfd/shared_region.h"

namespace fcvm::bench {
namespace {

struct Region {
  uint64_t address;
  uint64_t bytes;
  uint64_t offset;
};

void serve(int listener, int memory) {
  Fd peer(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  std::array<char, 4096> json{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  iovec buffer{json.data(), json.size() - 1};
  msghdr message{nullptr, 0, &buffer, 1, control.data(), control.size(), 0};
  if (recvmsg(peer, &message, MSG_CMSG_CLOEXEC) <= 0) return;
  int received = -1;
  std::memcpy(&received, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof received);
  Fd uffd(received);

  std::vector<Region> regions;
  for (const auto& region : nlohmann::json::parse(json.data())) {
    regions.push_back({region["base_host_virt_addr"], region["size"], region["offset"]});
  }
  SharedRegion file(memory, SharedRegion::READ_ONLY);
  std::array<pollfd, 2> events = {{{uffd, POLLIN, 0}, {peer, POLLIN, 0}}};
  while (poll(events.data(), events.size(), -1) > 0 && events[1].revents == 0) {
    uffd_msg fault{};
    if (read(uffd, &fault, sizeof fault) < 0) continue;
    uint64_t address = fault.arg.pagefault.address / PAGE_BYTES * PAGE_BYTES;
    for (const Region& region : regions) {
      if (address - region.address >= region.bytes) continue;
      const kj::byte* source = file.bytes().begin() + region.offset + (address - region.address);
      uffdio_copy copy{address, reinterpret_cast<uint64_t>(source), PAGE_BYTES, 0, 0};
      ioctl(uffd, UFFDIO_COPY, &copy);
    }
  }
}

}  // namespace

CopyingHandler::CopyingHandler(const Path& socket, int memory)
    : listener(listenUnix(socket)), thread(serve, listener.get(), memory) {}

// Wakes the thread if Firecracker never came.
CopyingHandler::~CopyingHandler() { shutdown(listener, SHUT_RDWR); }

}  // namespace fcvm::bench
