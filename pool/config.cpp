#include "pool/config.h"

#include <sched.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "common/error.h"
#include "common/units.h"
#include "pool/cgroups.h"

namespace fcvm {
namespace {

constexpr size_t MAX_CONFIG_BYTES = 1 * MIB;

using Readers = std::map<std::string, std::function<void(const toml::node&)>>;

size_t editDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (unsigned char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t index = 1; index < row.size(); ++index) {
      size_t replaced = diagonal + (std::tolower(letter) == to[index - 1] ? 0 : 1);
      diagonal =
          std::exchange(row[index], std::min({replaced, row[index] + 1, row[index - 1] + 1}));
    }
  }
  return row.back();
}

void readTable(const toml::table& table, const Readers& readers) {
  for (const auto& [key, value] : table) {
    std::string name(key.str());
    auto place = text(*key.source().path, ':', key.source().begin.line, ": ");
    auto reader = readers.find(name);
    if (reader == readers.end()) {
      auto nearest = std::ranges::min_element(
          readers, {}, [&name](const auto& entry) { return editDistance(name, entry.first); });
      fail(code::BAD_CONFIG, place, "unknown key `", printable(name.substr(0, 64)),
           "`; did you mean `", nearest->first, "`?");
    }
    try {
      reader->second(value);
    } catch (const kj::Exception& exception) {
      if (describe(exception).is(code::BAD_CONFIG)) throw;
      fail(code::BAD_CONFIG, place, '`', name, "`: ", describe(exception).message);
    }
  }
}

template <typename T>
T valueOf(const toml::node& node, const char* expected) {
  std::optional<T> value = node.value_exact<T>();
  if (!value) fail(code::BAD_REQUEST, "expected ", expected);
  return *value;
}

uint32_t countOf(const toml::node& node, int64_t least) {
  auto count = valueOf<int64_t>(node, "a whole number, without quotes");
  if (count < least || count > MAX_FORKS_LIMIT) {
    fail(code::BAD_REQUEST, "expected a number from ", least, " to ", MAX_FORKS_LIMIT);
  }
  return count;
}

std::optional<VmmKind> vmmOf(const std::string& name) {
  std::optional<VmmKind> kind = vmmNamed(name);
  if (!kind && name != "auto") {
    fail(code::BAD_REQUEST, '"', printable(name),
         "\" is not a VMM; use auto, firecracker, qemu-kvm or qemu-tcg");
  }
  return kind;
}

SpareRange sparesOf(const toml::node& node) {
  if (!node.is_table()) return {countOf(node, 0), countOf(node, 0)};
  std::optional<uint32_t> least;
  std::optional<uint32_t> most;
  readTable(*node.as_table(), {{"min", [&](auto& value) { least = countOf(value, 0); }},
                               {"max", [&](auto& value) { most = countOf(value, 0); }}});
  SpareRange range;
  range.min = least.value_or(std::min(range.min, most.value_or(range.min)));
  range.max = most.value_or(std::max(range.max, range.min));
  if (range.min > range.max) fail(code::BAD_REQUEST, "min is more than max");
  return range;
}

uint32_t usableCpus() {
  cpu_set_t cpus{};
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
}

}  // namespace

Capacity Config::capacity() const {
  uint64_t physical = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  uint64_t usable = std::min(physical, cgroupMemoryLimit());
  return {.machines = maxForks,
          .bytes = memoryBytes != 0 ? memoryBytes : usable / 5 * 4,
          .parallelStarts = 2 * usableCpus(),
          .parallelRefills = usableCpus()};
}

Config parseConfig(std::string_view toml, const std::string& source) {
  if (toml.size() > MAX_CONFIG_BYTES) fail(code::BAD_CONFIG, source, " is over the limit of 1 MiB");
  toml::table table;
  try {
    table = toml::parse(toml, source);
  } catch (const toml::parse_error& problem) {
    fail(code::BAD_CONFIG, source, ':', problem.source().begin.line, ": ",
         printable(problem.description()));
  }

  Config config;
  auto flag = [](const toml::node& node) {
    return valueOf<bool>(node, "true or false, without quotes");
  };
  auto string = [](const toml::node& node) {
    return valueOf<std::string>(node, "a value in quotes");
  };
  auto size = [&](const toml::node& node) {
    uint64_t bytes = parseSize(string(node));
    if (bytes == 0) fail(code::BAD_REQUEST, "expected more than 0; leave it out for the default");
    return bytes;
  };
  auto seconds = [&](const toml::node& node) {
    auto count = std::chrono::ceil<std::chrono::seconds>(parseDuration(string(node))).count();
    if (count == 0) fail(code::BAD_REQUEST, "expected more than no time");
    return static_cast<uint32_t>(count);
  };
  readTable(table,
            {{"vmm", [&](auto& node) { config.host.vmm = vmmOf(string(node)); }},
             {"jail", [&](auto& node) { config.host.jail = flag(node); }},
             {"pager", [&](auto& node) { config.host.pager = flag(node); }},
             {"max_forks", [&](auto& node) { config.maxForks = countOf(node, 1); }},
             {"memory", [&](auto& node) { config.memoryBytes = size(node); }},
             {"start_timeout", [&](auto& node) { config.startTimeoutSeconds = seconds(node); }},
             {"spares", [&](auto& node) { config.spares = sparesOf(node); }}});
  return config;
}

Config loadConfig(const Path& file) {
  Config config = parseConfig(tryReadFile(file).value_or(""), file);
  if (const char* forced = std::getenv("FCVM_POOL_VMM"); forced != nullptr && *forced != '\0') {
    try {
      config.host.vmm = vmmOf(forced);
    } catch (const kj::Exception& exception) {
      fail(code::BAD_CONFIG, "FCVM_POOL_VMM: ", describe(exception).message);
    }
  }
  return config;
}

}  // namespace fcvm
