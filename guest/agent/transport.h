#pragma once

#include <kj/io.h>

namespace fcvm::guest {

// The byte stream under the link: a virtio-serial port if the VMM has one, else vsock.
class Transport {
 public:
  Transport();

  // Non-blocking.
  int fd() const { return stream; }
  // Waits for the host's next stream. A serial port outlasts snapshots, and so stays as it is; a
  // vsock connection does not.
  void awaitHost();

 private:
  kj::AutoCloseFd listener;
  kj::AutoCloseFd stream;
};

}  // namespace fcvm::guest
