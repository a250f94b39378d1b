// PID 1 of every guest.

#include <sys/resource.h>
#include <sys/stat.h>

#include <cstdio>

#include "guest/agent/agent.h"
#include "guest/agent/root.h"

int main() {
  try {
    umask(022);
    const rlimit files{fcvm::guest::MAX_OPEN_FILES, fcvm::guest::MAX_OPEN_FILES};
    KJ_SYSCALL(setrlimit(RLIMIT_NOFILE, &files));
    fcvm::guest::enterRoot();
    fcvm::guest::Agent().run();
  } catch (const std::exception& cause) {
    // The kernel panics when init exits, and the host reports this line with that.
    std::fprintf(stderr, "fcvm-pool-agent: %s\n", cause.what());
    return 1;
  }
}
