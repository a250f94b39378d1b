#include "common/sockets.h"

#include <kj/debug.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

namespace fcvm {
namespace {

Fd makeSocket() {
  int fd = -1;
  KJ_SYSCALL(fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return Fd(fd);
}

// An address holds 107 bytes, so the socket is named relative to its open folder.
int callWithAddress(int (*call)(int, const sockaddr*, socklen_t), int fd, const Path& path) {
  Fd folder(open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (folder.get() < 0) return -1;
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  (pathOfFd(folder) / path.filename()).native().copy(address.sun_path, sizeof address.sun_path - 1);
  return call(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace

std::optional<Fd> tryConnectUnix(const Path& path) {
  Fd fd = makeSocket();
  if (callWithAddress(connect, fd, path) < 0) return std::nullopt;
  return fd;
}

Fd listenUnix(const Path& path) {
  Fd fd = makeSocket();
  KJ_SYSCALL(fchmod(fd, 0600));  // bind() gives the file this mode.
  unlink(path.c_str());
  if (callWithAddress(bind, fd, path) < 0 || listen(fd, SOMAXCONN) < 0) {
    failIo("listen on", path.native());
  }
  return fd;
}

std::pair<Fd, Fd> makeSocketPair() {
  std::array<int, 2> ends{};
  KJ_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()));
  return {Fd(ends[0]), Fd(ends[1])};
}

kj::Own<kj::AsyncIoStream> asyncSocket(kj::AsyncIoContext& io, Fd socket) {
  return io.lowLevelProvider->wrapSocketFd(kj::mv(socket));
}

kj::Promise<void> afterDelay(kj::AsyncIoContext& io, kj::Duration delay) {
  return io.provider->getTimer().atTime(kj::systemPreciseMonotonicClock().now() + delay);
}

}  // namespace fcvm
