#pragma once
// Unix sockets, at paths of any length.

#include <kj/async-io.h>

#include <utility>

#include "common/files.h"

namespace fcvm {

// Leaves errno set when nobody listens.
std::optional<Fd> tryConnectUnix(const Path& path);
// Replaces any socket at `path` with one that only this user can open.
Fd listenUnix(const Path& path);
std::pair<Fd, Fd> makeSocketPair();

kj::Own<kj::AsyncIoStream> asyncSocket(kj::AsyncIoContext& io, Fd socket);

// Like Timer::afterDelay, but counts from now even if the event loop has just been blocked.
kj::Promise<void> afterDelay(kj::AsyncIoContext& io, kj::Duration delay);

}  // namespace fcvm
