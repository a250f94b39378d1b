#include "guest/agent/transport.h"

#include <fcntl.h>
#include <glob.h>
#include <kj/debug.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

// After sys/socket.h, which it needs.
#include <linux/vm_sockets.h>

#include "guest/frame.h"

namespace fcvm::guest {
namespace {

std::optional<std::string> firstMatch(const char* pattern) {
  glob_t matches{};
  KJ_DEFER(globfree(&matches));
  if (glob(pattern, 0, nullptr, &matches) != 0) return std::nullopt;
  return matches.gl_pathv[0];
}

kj::AutoCloseFd openSerialPort() {
  // The port appears, and then connects, a moment after its controller.
  for (;; usleep(1000)) {
    std::optional<std::string> path = firstMatch("/dev/vport*");
    if (!path) continue;
    kj::AutoCloseFd port(open(path->c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    pollfd state{port.get(), POLLOUT, 0};
    if (port.get() >= 0 && poll(&state, 1, 0) == 1 && state.revents == POLLOUT) return port;
  }
}

}  // namespace

Transport::Transport() {
  if (firstMatch("/sys/bus/virtio/drivers/virtio_console/virtio*")) {
    stream = openSerialPort();
    return;
  }
  listener = kj::AutoCloseFd(socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_vm address{};
  address.svm_family = AF_VSOCK;
  address.svm_cid = VMADDR_CID_ANY;
  address.svm_port = link::VSOCK_PORT;
  KJ_SYSCALL(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address));
  KJ_SYSCALL(listen(listener, 1));
}

void Transport::awaitHost() {
  if (listener.get() < 0) return;
  stream = nullptr;
  int fd = -1;
  KJ_SYSCALL(fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  stream = kj::AutoCloseFd(fd);
}

}  // namespace fcvm::guest
