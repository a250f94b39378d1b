#include "api/doctor.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "common/child.h"
#include "common/error.h"
#include "common/home.h"
#include "pool/cgroups.h"
#include "pool/config.h"

namespace fcvm {
namespace {

enum Verdict { OK, NOTE, FAILED };

class Report {
 public:
  void add(Verdict verdict, const char* subject, const std::string& finding) {
    constexpr std::array<const char*, 3> WORDS = {"ok", "note", "FAILED"};
    std::printf("%-7s%-13s%s\n", WORDS.at(verdict), subject, finding.c_str());
    failed = failed || verdict == FAILED;
  }

  void addOptional(const char* subject, const std::optional<std::string>& obstacle,
                   const std::string& ifPresent, const std::string& cost) {
    add(obstacle ? NOTE : OK, subject, obstacle ? text(cost, ": ", *obstacle) : ifPresent);
  }

  int status() const { return failed ? 1 : 0; }

 private:
  bool failed = false;
};

void checkVmm(Report& report, const Config& config) {
  kj::Own<Host::Reader> host;
  try {
    host = probeHost(config.host);
  } catch (const kj::Exception& cause) {
    Failure failure = describe(cause);
    report.add(FAILED, failure.is(code::JAIL_UNAVAILABLE) ? "jail" : "vmm", failure.message);
    return;
  }
  auto platform = host->getPlatform();
  report.add(OK, "vmm",
             text(nameOf(platform.getVmm()), ' ', platform.getVmmVersion(), " (",
                  host->getProgram(), ')'));
  if (host->getJailed()) {
    report.add(OK, "jail",
               text("namespaces, seccomp, no capabilities, and ",
                    host->getOwnUids() ? "a uid for each fork" : "this user's uid"));
  } else {
    report.add(NOTE, "jail",
               "off in config.toml: a guest that escapes its VMM has this user's rights");
  }

  std::optional<std::string> obstacle;
  if (host->getPagerObstacle().size() > 0) obstacle = host->getPagerObstacle();
  if (obstacle && config.host.pager && access("/dev/userfaultfd", R_OK | W_OK) != 0) {
    *obstacle += errno == EACCES ? "; run `fcvm-pool doctor --fix`" : "; it needs Linux 6.1";
  }
  report.addOptional("pager", obstacle, "userfaultfd, ptrace and io_uring",
                     "a cold template loads whole before its first fork, and its shared memory can "
                     "grow to the guest's full size");
}

void checkBuildTools(Report& report) {
  std::string missing;
  for (const char* name : {"vmlinux", "initramfs.cpio", "modules.sqfs", "busybox"}) {
    if (!std::filesystem::exists(installedFile(name))) missing += text(' ', installedFile(name));
  }
  for (const char* name : {"tar2sqfs", "mke2fs"}) {
    if (!findProgram(name)) missing += text(' ', name);
  }
  report.add(missing.empty() ? OK : FAILED, "builds",
             missing.empty() ? "guest kernel, tar2sqfs and mke2fs"
                             : text("missing:", missing, "; run scripts/build"));
}

void fixHost() {
  const passwd* user = getpwuid(geteuid());
  if (user == nullptr) fail(code::BAD_CONFIG, "uid ", geteuid(), " has no name to grant access to");
  std::vector<std::string> command = {installedFile("fcvm-pool-fix-host"), user->pw_name,
                                      installedFile("fcvm-pool").parent_path()};
  if (geteuid() != 0) {
    std::optional<Path> sudo = findProgram("sudo");
    if (!sudo) {
      fail(code::PERMISSION_DENIED, "sudo is missing; as root, run: ", kj::strArray(command, " "));
    }
    command.insert(command.begin(), *sudo);
  }
  ChildExit exit = spawn(command, {.fds = {STDIN_FILENO, STDERR_FILENO, STDERR_FILENO}}).wait();
  if (!exit.succeeded()) fail(code::PERMISSION_DENIED, command.front(), ' ', exit.describe());
  // AppArmor attaches a profile at exec.
  Path self = installedFile("fcvm-pool-daemon");
  execl(self.c_str(), self.c_str(), "doctor", nullptr);
  failIo("run", self.native());
}

}  // namespace

int runDoctor(bool fix) {
  if (fix) fixHost();
  Report report;
  Home home = Home::fromEnvironment();
  report.add(OK, "home", home.state);
  Config config;
  try {
    config = loadConfig(home.config);
    report.add(
        OK, "config",
        text(home.config, std::filesystem::exists(home.config) ? "" : " (absent, so defaults)"));
  } catch (const kj::Exception& cause) {
    report.add(FAILED, "config", describe(cause).message);
  }
  report.addOptional("kvm", kvmObstacle(), "/dev/kvm",
                     "guests are emulated, and run several times slower");
  report.addOptional("firecracker", firecrackerObstacle(),
                     "installed; it is used wherever KVM works", "QEMU is used");
  checkVmm(report, config);
  report.addOptional("cgroups", cgroupObstacle(), "memory, CPU and process limits for each fork",
                     "only a guest's own size limits its VMM");
  checkBuildTools(report);
  return report.status();
}

}  // namespace fcvm
