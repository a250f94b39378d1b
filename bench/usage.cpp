#include "bench/usage.h"

#include <sstream>

#include "common/error.h"
#include "common/files.h"

namespace fcvm::bench {
namespace {

constexpr double KIB_PER_MIB = 1024;

std::istringstream procFile(const Path& path) {
  return std::istringstream(tryReadFile(path).value_or(""));
}

double cpuMs(pid_t process, bool includeSelf) {
  double total = 0;
  for (const auto& thread : std::filesystem::directory_iterator(text("/proc/", process, "/task"))) {
    double nanoseconds = 0;
    if (includeSelf) procFile(thread.path() / "schedstat") >> nanoseconds;
    total += nanoseconds / 1e6;
    std::istringstream children = procFile(thread.path() / "children");
    for (pid_t child = 0; children >> child;) total += cpuMs(child, true);
  }
  return total;
}

}  // namespace

MemoryUse memoryOf(pid_t process) {
  MemoryUse use;
  std::istringstream smaps = procFile(text("/proc/", process, "/smaps"));
  bool isGuest = false;
  double anonymous = 0;
  for (std::string line; std::getline(smaps, line);) {
    isGuest = isGuest || line.find("/memfd:fcvm-memory") != std::string::npos;
    if (line.starts_with("Anonymous:")) anonymous = std::stod(line.substr(10)) / KIB_PER_MIB;
    if (!line.starts_with("VmFlags:")) continue;
    // "um" marks a range that is registered with a userfaultfd.
    (isGuest || line.find(" um") != std::string::npos ? use.guestMib : use.otherMib) += anonymous;
    isGuest = false;
  }
  std::string status = procFile(text("/proc/", process, "/status")).str();
  use.otherMib += std::stod(status.substr(status.find("VmPTE:") + 6)) / KIB_PER_MIB;
  return use;
}

double descendantsCpuMs(pid_t process) { return cpuMs(process, false); }

}  // namespace fcvm::bench
