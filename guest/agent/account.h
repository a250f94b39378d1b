#pragma once

#include <sys/types.h>

#include <string>
#include <variant>
#include <vector>

namespace fcvm::guest {

struct Account {
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;
  std::string home = "/root";
};

// Resolves USER[:GROUP] as Docker does: a number needs no entry, and a named group replaces the
// user's own. The alternative says what is wrong.
std::variant<Account, std::string> findAccount(std::string_view spec);

}  // namespace fcvm::guest
