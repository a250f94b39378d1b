#include "guest/agent/launch.h"

#include <grp.h>
#include <pwd.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <optional>
#include <vector>

namespace fcvm::guest {
namespace {

constexpr uint8_t NOT_RUNNABLE = 126;
constexpr uint8_t NOT_FOUND = 127;
constexpr const char* DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

struct Account {
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
  std::string home = "/root";
};

std::optional<uint32_t> asId(std::string_view name) {
  uint32_t id = 0;
  auto [end, problem] = std::from_chars(name.begin(), name.end(), id);
  // The kernel reads the largest id as "leave it as it is", which would mean root.
  if (problem != std::errc() || end != name.end() || id == UINT32_MAX) return std::nullopt;
  return id;
}

// The image's own files are read directly: a static program cannot load its NSS modules.
template <typename Entry, typename Visit>
void forEachEntry(const char* path, Entry* (*next)(FILE*), Visit visit) {
  FILE* file = std::fopen(path, "re");
  if (file == nullptr) return;
  while (const Entry* entry = next(file)) visit(*entry);
  std::fclose(file);
}

// As Docker does: a number needs no entry, and a named group replaces the user's own.
std::variant<Account, StartError> findAccount(std::string_view spec) {
  std::string_view user = spec.substr(0, spec.find(':'));
  std::string_view groupName = spec.substr(std::min(spec.size(), user.size() + 1));
  std::optional<uint32_t> uid = user.empty() || user == "root" ? 0 : asId(user);

  Account account;
  account.home = uid == 0U ? "/root" : "/";
  std::string login;
  forEachEntry("/etc/passwd", fgetpwent, [&](const passwd& entry) {
    if (!login.empty() || (uid ? entry.pw_uid != *uid : entry.pw_name != user)) return;
    login = entry.pw_name;
    uid = entry.pw_uid;
    account.gid = entry.pw_gid;
    account.home = entry.pw_dir;
  });
  if (!uid) return StartError{NOT_RUNNABLE, "no user \"" + std::string(user) + "\" in /etc/passwd"};
  account.uid = *uid;

  std::optional<uint32_t> gid = groupName.empty() ? account.gid : asId(groupName);
  forEachEntry("/etc/group", fgetgrent, [&](const group& entry) {
    if (!gid && entry.gr_name == groupName) gid = entry.gr_gid;
    for (char** member = entry.gr_mem; groupName.empty() && *member != nullptr; ++member) {
      if (*member == login) account.groups.push_back(entry.gr_gid);
    }
  });
  if (!gid) {
    return StartError{NOT_RUNNABLE, "no group \"" + std::string(groupName) + "\" in /etc/group"};
  }
  account.gid = *gid;
  return account;
}

// Strings, and the null-terminated array of them that exec takes.
class StringArray {
 public:
  explicit StringArray(capnp::List<capnp::Data>::Reader list) {
    for (auto item : list) strings.emplace_back(item.asChars().begin(), item.size());
  }

  void setDefault(const std::string& prefix, const std::string& value) {
    auto sets = [&prefix](const std::string& entry) { return entry.starts_with(prefix); };
    if (std::ranges::none_of(strings, sets)) strings.push_back(prefix + value);
  }

  char** pointers() {
    for (std::string& string : strings) array.push_back(string.data());
    array.push_back(nullptr);
    return array.data();
  }

 private:
  std::vector<std::string> strings;
  std::vector<char*> array;
};

struct Plan {
  std::array<int, 3> stdio;
  bool stdinIsPipe;
  std::optional<Account> account;
  std::string workdir;
  char** argv;
  char** envp;

  // Written by the child, which shares our memory until it execs.
  enum Step { NONE, SET_USER, ENTER_WORKDIR, EXECUTE } failedStep = NONE;
  int cause = 0;
};

int runChild(void* argument) {
  Plan& plan = *static_cast<Plan*>(argument);
  auto giveUp = [&plan](Plan::Step step) {
    plan.failedStep = step;
    plan.cause = errno;
    return NOT_RUNNABLE;
  };
  sigset_t none{};
  sigprocmask(SIG_SETMASK, &none, nullptr);
  setsid();
  const rlimit files{FD_SETSIZE, MAX_OPEN_FILES};  // Programs that use select() need this.
  setrlimit(RLIMIT_NOFILE, &files);
  for (int target = 0; target < 3; ++target) dup2(plan.stdio[target], target);

  if (const auto& account = plan.account) {
    // Opening /dev/stdout and its like checks the pipe's owner.
    for (int stream = plan.stdinIsPipe ? 0 : 1; stream < 3; ++stream) {
      syscall(SYS_fchown, stream, account->uid, -1);
    }
    if (syscall(SYS_setgroups, account->groups.size(), account->groups.data()) < 0 ||
        syscall(SYS_setgid, account->gid) < 0 || syscall(SYS_setuid, account->uid) < 0) {
      return giveUp(Plan::SET_USER);
    }
  }
  if (!plan.workdir.empty() && chdir(plan.workdir.c_str()) < 0) return giveUp(Plan::ENTER_WORKDIR);
  environ = plan.envp;  // For the search along the command's own PATH.
  execvp(plan.argv[0], plan.argv);
  return giveUp(Plan::EXECUTE);
}

}  // namespace

std::variant<pid_t, StartError> launch(link::Spawn::Reader spawn, const std::string& hostname,
                                       const std::array<int, 3>& stdio) {
  std::optional<Account> account;
  if (spawn.getUser().size() > 0) {
    auto found = findAccount(spawn.getUser().cStr());
    if (auto* problem = std::get_if<StartError>(&found)) return *problem;
    account = std::get<Account>(found);
  }
  StringArray argv(spawn.getArgv());
  StringArray env(spawn.getEnv());
  env.setDefault("PATH=", DEFAULT_PATH);
  env.setDefault("HOME=", account ? account->home : "/root");
  env.setDefault("HOSTNAME=", hostname);
  auto workdir = spawn.getWorkdir().asChars();
  Plan plan{stdio,           spawn.getHasStdin(), account, {workdir.begin(), workdir.size()},
            argv.pointers(), env.pointers()};

  // Room for execvp to copy the longest argument list, as it does for a script with no "#!".
  alignas(16) static std::array<char, 4 << 20> stack;
  char** ownEnvironment = environ;
  pid_t pid = clone(runChild, stack.end(), CLONE_VM | CLONE_VFORK | SIGCHLD, &plan);
  environ = ownEnvironment;

  std::string reason =
      pid < 0 || plan.cause != 0 ? std::strerror(pid < 0 ? errno : plan.cause) : "";
  if (pid < 0) return StartError{NOT_RUNNABLE, "cannot start a process: " + reason};
  switch (plan.failedStep) {
    case Plan::SET_USER:
      return StartError{NOT_RUNNABLE, "cannot change user: " + reason};
    case Plan::ENTER_WORKDIR:
      return StartError{NOT_RUNNABLE, "cannot enter " + plan.workdir + ": " + reason};
    case Plan::EXECUTE:
      return StartError{plan.cause == ENOENT ? NOT_FOUND : NOT_RUNNABLE,
                        "cannot run " + std::string(plan.argv[0]) + ": " + reason};
    case Plan::NONE:
      break;
  }
  return pid;
}

}  // namespace fcvm::guest
