#include "pool/priority.h"

#include <sched.h>

#include <filesystem>
#include <thread>

#include "common/error.h"

namespace fcvm {
namespace {

bool setPolicy(pid_t thread, int policy) {
  sched_param none{};
  return sched_setscheduler(thread, policy, &none) == 0;
}

// Anyone may enter SCHED_IDLE, but leaving it is a privilege.
int lowestReversiblePolicy() {
  bool reversible = false;
  std::jthread([&] { reversible = setPolicy(0, SCHED_IDLE) && setPolicy(0, SCHED_OTHER); }).join();
  return reversible ? SCHED_IDLE : SCHED_BATCH;
}

}  // namespace

void setBackground(pid_t process, bool background) {
  static const int backgroundPolicy = lowestReversiblePolicy();
  std::error_code goneAlready;
  std::filesystem::directory_iterator thread(text("/proc/", process, "/task"), goneAlready);
  for (; thread != decltype(thread)(); thread.increment(goneAlready)) {
    setPolicy(std::stoi(thread->path().filename()), background ? backgroundPolicy : SCHED_OTHER);
  }
}

}  // namespace fcvm
