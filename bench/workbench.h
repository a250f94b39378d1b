#pragma once

#include <chrono>

#include "api/client.h"
#include "pool/config.h"
#include "snapshotter/snapshot.h"

namespace fcvm::bench {

using Clock = std::chrono::steady_clock;
using Words = std::vector<std::string>;

inline double millisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

constexpr const char* TEMPLATE = "bench";

// A daemon in a home of its own, so that a benchmark never disturbs the user's. It is stopped, and
// its home deleted, on destruction.
class Workbench {
 public:
  Workbench(kj::AsyncIoContext& io, const Path& folder, const HostOptions& options);
  Workbench(const Workbench&) = delete;
  ~Workbench() noexcept(false);

  void build(const std::string& image, unsigned cpus, uint64_t memoryBytes,
             const std::string& warmup);
  // Takes the very snapshot that `other` built.
  void copyStoreOf(const Workbench& other);
  void warm(unsigned spares, unsigned maxSpares = 0);
  // Leaves a daemon running that has loaded nothing.
  void restart();

  const Home& home() const { return where; }
  Client& client() { return *connection; }
  Path snapshotFolder() const;

  // Milliseconds from asking for a fork to the command's exit. The release is awaited, untimed.
  double timeFork(const Words& command, bool expectHit);
  // The same for a whole `fcvm-pool run` process.
  double timeCli(const Words& command);

 private:
  kj::AsyncIoContext& io;
  Home where;
  std::optional<Client> connection;
};

void requireSuccess(int status, const Words& command);
// Drops a file, or a folder's files, from the host's page cache.
void evict(const Path& path);

}  // namespace fcvm::bench
