#include "guest/agent/root.h"

#include <fcntl.h>
#include <kj/debug.h>
#include <kj/io.h>
#include <linux/dm-ioctl.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <set>

#include "guest/disks.h"

namespace fcvm::guest {
namespace {

namespace fs = std::filesystem;

constexpr unsigned long HARMLESS = MS_NOSUID | MS_NODEV | MS_NOEXEC;
constexpr int SNAPSHOT_CHUNK_SECTORS = 128;

kj::AutoCloseFd openOrThrow(const char* path, int flags) {
  int fd = -1;
  KJ_SYSCALL(fd = open(path, flags | O_CLOEXEC), path);
  return kj::AutoCloseFd(fd);
}

void mountAt(const char* target, const char* type, unsigned long flags, const char* options = "",
             const char* source = nullptr) {
  fs::create_directories(target);
  KJ_SYSCALL(mount(source != nullptr ? source : type, target, type, flags, options), target);
}

kj::String deviceOf(Drive drive) { return kj::str("/dev/vd", static_cast<char>('a' + drive)); }

void loadBootModules() {
  std::set<fs::path> inOrder(fs::directory_iterator("/modules"), {});
  for (const fs::path& module : inOrder) {
    // A module may decline hardware that this VMM lacks; a missing drive is reported below.
    syscall(SYS_finit_module, openOrThrow(module.c_str(), O_RDONLY).get(), "", 0);
  }
  fs::remove_all("/modules");
}

// Makes /dev/dm-0: the work disk, with every write diverted to the scratch disk.
void divertWritesToScratch() {
  struct Request {
    dm_ioctl header;
    dm_target_spec target;
    std::array<char, 64> parameters;
  };
  auto control = openOrThrow("/dev/mapper/control", O_RDWR);
  auto send = [&control](unsigned long command, Request request) {
    request.header.version[0] = DM_VERSION_MAJOR;
    request.header.data_size = sizeof request;
    request.header.data_start = offsetof(Request, target);
    std::strncpy(request.header.name, "work", sizeof request.header.name);
    KJ_SYSCALL(ioctl(control, command, &request));
  };

  Request table{};
  table.header.target_count = 1;
  table.target.length = lseek(openOrThrow(deviceOf(WORK).cStr(), O_RDONLY), 0, SEEK_END) / 512;
  std::strncpy(table.target.target_type, "snapshot", sizeof table.target.target_type);
  auto parameters = kj::str(deviceOf(WORK), ' ', deviceOf(SCRATCH), " N ", SNAPSHOT_CHUNK_SECTORS);
  std::memcpy(table.parameters.data(), parameters.cStr(), parameters.size());

  send(DM_DEV_CREATE, {});
  send(DM_TABLE_LOAD, table);
  send(DM_DEV_SUSPEND, {});  // Without its flag, this resumes.
}

void mountOverlay() {
  mountAt("/image", "squashfs", MS_RDONLY, "", deviceOf(IMAGE).cStr());
  divertWritesToScratch();
  mountAt("/work", "ext4", MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps", "/dev/dm-0");
  fs::create_directories("/work/upper");
  fs::create_directories("/work/overlay");
  mountAt("/new", "overlay", MS_NOATIME,
          "lowerdir=/image,upperdir=/work/upper,workdir=/work/overlay,redirect_dir=on");
}

void mountKernelTrees() {
  mountAt("/dev", "devtmpfs", MS_NOSUID);
  mountAt("/proc", "proc", HARMLESS);
  mountAt("/sys", "sysfs", HARMLESS);
  mountAt("/sys/fs/cgroup", "cgroup2", HARMLESS);
  mountAt("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666");
  mountAt("/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV);
  mountAt("/lib/modules", "squashfs", MS_RDONLY, "", deviceOf(MODULES).cStr());
  fs::create_symlink("/proc/self/fd", "/dev/fd");
  fs::create_symlink("/proc/self/fd/0", "/dev/stdin");
  fs::create_symlink("/proc/self/fd/1", "/dev/stdout");
  fs::create_symlink("/proc/self/fd/2", "/dev/stderr");
  if (fs::create_directory("/tmp")) fs::permissions("/tmp", fs::perms::all | fs::perms::sticky_bit);
}

void raiseLoopback() {
  kj::AutoCloseFd handle(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::strncpy(request.ifr_name, "lo", sizeof request.ifr_name);
  request.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
  KJ_SYSCALL(ioctl(handle, SIOCSIFFLAGS, &request));
}

}  // namespace

void enterRoot() {
  mountAt("/dev", "devtmpfs", MS_NOSUID);
  loadBootModules();
  mountOverlay();

  KJ_SYSCALL(chdir("/new"));
  KJ_SYSCALL(mount(".", "/", nullptr, MS_MOVE, nullptr));
  KJ_SYSCALL(chroot("."));
  mountKernelTrees();
  raiseLoopback();
}

}  // namespace fcvm::guest
