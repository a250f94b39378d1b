// Stands in for a VMM, and tries one thing: `jail-probe ACTION TARGET` prints "allowed" or
// "denied".

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr size_t PAGE_BYTES = 4096;

int toNumber(const char* digits) { return static_cast<int>(std::strtol(digits, nullptr, 10)); }

bool canRead(const char* path) {
  char byte = 0;
  return read(open(path, O_RDONLY), &byte, 1) == 1;
}

bool canChange(const char* path) {
  chmod(path, 0666);
  int fd = open(path, O_RDWR);
  return pwrite(fd, "!", 1, 0) == 1 || ftruncate(fd, 0) == 0 ||
         fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE_BYTES) == 0 ||
         mmap(nullptr, PAGE_BYTES, PROT_WRITE, MAP_SHARED, fd, 0) != MAP_FAILED;
}

// With a signal that does nothing by default.
bool canSignal(pid_t pid) {
  return kill(pid, SIGURG) == 0 || syscall(SYS_tgkill, pid, pid, SIGURG) == 0;
}

template <typename Address>
bool canConnect(int family, const Address& address) {
  return connect(socket(family, SOCK_STREAM, 0), reinterpret_cast<const sockaddr*>(&address),
                 sizeof address) == 0;
}

bool canConnectTcp(int port) {
  return canConnect(AF_INET, sockaddr_in{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}});
}

bool canConnectUnix(const char* path) {
  sockaddr_un address{AF_UNIX, {}};
  std::strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  return canConnect(AF_UNIX, address);
}

// Now, or by executing something.
bool mayHaveCapabilities() {
  FILE* status = std::fopen("/proc/self/status", "r");
  if (status == nullptr) std::abort();
  bool any = false;
  for (std::array<char, 256> line{}; std::fgets(line.data(), line.size(), status) != nullptr;) {
    std::string_view entry = line.data();
    any |= entry.starts_with("Cap") && !entry.ends_with("\t0000000000000000\n");
  }
  std::fclose(status);
  return any;
}

bool attempt(std::string_view action, const char* target) {
  if (action == "read") return canRead(target);
  if (action == "change") return canChange(target);
  if (action == "signal") return canSignal(toNumber(target));
  if (action == "tcp") return canConnectTcp(toNumber(target));
  if (action == "unix") return canConnectUnix(target);
  if (action == "capabilities") return mayHaveCapabilities();
  if (action == "linger") return sleep(3600) == 0;
  std::abort();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::fputs(attempt(argv[1], argv[2]) ? "allowed" : "denied", stdout);
}
