#include "guest/agent/account.h"

#include <grp.h>
#include <pwd.h>

#include <charconv>
#include <cstdint>
#include <cstdio>
#include <optional>

namespace fcvm::guest {
namespace {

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

}  // namespace

std::variant<Account, std::string> findAccount(std::string_view spec) {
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
  if (!uid) return "no user \"" + std::string(user) + "\" in /etc/passwd";
  account.uid = *uid;

  std::optional<uint32_t> gid = groupName.empty() ? account.gid : asId(groupName);
  forEachEntry("/etc/group", fgetgrent, [&](const group& entry) {
    if (!gid && entry.gr_name == groupName) gid = entry.gr_gid;
    for (char** member = entry.gr_mem; groupName.empty() && *member != nullptr; ++member) {
      if (*member == login) account.groups.push_back(entry.gr_gid);
    }
  });
  if (!gid) {
    return "no group \"" + std::string(groupName) + "\" in /etc/group";
  }
  account.gid = *gid;
  return account;
}

}  // namespace fcvm::guest
