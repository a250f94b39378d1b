#include "bench/workbench.h"

#include <kj/debug.h>
#include <unistd.h>

#include "common/child.h"

namespace fcvm::bench {

namespace fs = std::filesystem;

Workbench::Workbench(kj::AsyncIoContext& io, const Path& folder, const HostOptions& options)
    : io(io), where(Home::at(folder)) {
  stopDaemon(io, where);  // An interrupted run may have left one.
  fs::remove_all(where.state);
  makePrivateDirectory(where.state);
  replaceFile(where.config,
              asBytes(text("vmm = \"", nameOf(*options.vmm), "\"\njail = ", options.jail,
                           "\npager = ", options.pager, "\nspares = 0\n")));
  restart();
}

Workbench::~Workbench() noexcept(false) {
  connection.reset();
  kj::runCatchingExceptions([this] { stopDaemon(io, where); });
  std::error_code ignored;
  fs::remove_all(where.state, ignored);
}

void Workbench::restart() {
  connection.reset();
  stopDaemon(io, where);
  connection.emplace(io, where);
  client().pool().statsRequest().send().wait(io.waitScope);  // Has it probe the host now.
}

void Workbench::build(const std::string& image, unsigned cpus, uint64_t memoryBytes,
                      const std::string& warmup) {
  auto request = client().pool().buildRequest();
  request.setName(TEMPLATE);
  request.getRecipe().setImage(image);
  request.getRecipe().setWarmup(warmup);
  request.getRecipe().setCpus(cpus);
  request.getRecipe().setMemoryBytes(memoryBytes);
  request.send().wait(io.waitScope);
}

void Workbench::copyStoreOf(const Workbench& other) {
  fs::copy(other.where.store(), where.store(),
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
}

void Workbench::warm(unsigned spares, unsigned maxSpares) {
  auto request = client().pool().warmRequest();
  request.setTemplateName(TEMPLATE);
  request.setMinSpares(spares);
  request.setMaxSpares(maxSpares);
  request.send().wait(io.waitScope);
}

Path Workbench::snapshotFolder() const {
  return *fs::directory_iterator(where.store() / "snapshots");
}

double Workbench::timeFork(const Words& command, bool expectHit) {
  auto start = Clock::now();
  rpc::Fork::Client fork = client().fork(TEMPLATE);
  auto result = run(fork, command).wait(io.waitScope);
  double elapsed = millisecondsSince(start);

  requireSuccess(result.getExit().getStatus(), command);
  KJ_REQUIRE(fork.inspectRequest().send().wait(io.waitScope).getInfo().getHit() == expectHit);
  fork.releaseRequest().send().wait(io.waitScope);
  return elapsed;
}

double Workbench::timeCli(const Words& command) {
  Words argv = {installedFile("fcvm-pool"), "run", TEMPLATE, "--"};
  argv.insert(argv.end(), command.begin(), command.end());
  SpawnOptions options{.fds = {-1, -1, STDERR_FILENO},
                       .environment = {text("FCVM_POOL_HOME=", where.state)}};
  auto start = Clock::now();
  ChildExit exit = spawn(argv, options).wait();
  double elapsed = millisecondsSince(start);
  requireSuccess(exit.value, command);
  return elapsed;
}

void requireSuccess(int status, const Words& command) {
  if (status != 0)
    fail(code::BAD_REQUEST, '`', printable(command[0]), "` ended with status ", status);
}

void evict(const Path& path) {
  if (fs::is_directory(path)) {
    for (const auto& entry : fs::directory_iterator(path)) evict(entry);
    return;
  }
  syncPath(path);
  posix_fadvise(openFile(path), 0, 0, POSIX_FADV_DONTNEED);
}

}  // namespace fcvm::bench
