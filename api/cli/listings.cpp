// The commands that show something. Each builds its JSON, and tables are drawn from that.

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "api/cli/options.h"
#include "api/cli/session.h"
#include "common/units.h"

namespace fcvm::cli {
namespace {

using Json = nlohmann::ordered_json;

struct Column {
  const char* heading;
  std::string key;
};

Json textOrNull(capnp::Text::Reader value) {
  return value.size() > 0 ? Json(value.cStr()) : Json();
}

// A key's ending tells its unit.
std::string cell(const std::string& key, const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_string()) return printable(value.get<std::string>());
  if (key.ends_with("_bytes")) return formatSize(value.get<uint64_t>());
  if (key.ends_with("_ms")) return formatDuration(std::chrono::milliseconds(value.get<int64_t>()));
  if (!value.is_object()) return value.dump();
  std::string pairs;
  for (const auto& [name, entry] : value.items()) {
    pairs += text(pairs.empty() ? "" : ",", printable(name), '=', cell("", entry));
  }
  return pairs.empty() ? "-" : pairs;
}

void printRows(const std::vector<Words>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Words& row : rows) {
    for (size_t index = 0; index < row.size(); ++index)
      widths[index] = std::max(widths[index], row[index].size());
  }
  std::string out;
  for (const Words& row : rows) {
    for (size_t index = 0; index + 1 < row.size(); ++index) {
      out += row[index] + std::string(widths[index] - row[index].size() + 2, ' ');
    }
    out += row.back() + '\n';
  }
  writeAll(STDOUT_FILENO, asBytes(out));
}

// An array needs `columns`; an object is shown one key to a line.
int print(const Options& options, const Json& value, const std::vector<Column>& columns = {}) {
  if (options.json) {
    writeAll(STDOUT_FILENO,
             asBytes(value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n'));
    return 0;
  }
  std::vector<Words> rows;
  if (value.is_object()) {
    for (const auto& [key, entry] : value.items()) rows.push_back({key, cell(key, entry)});
  } else {
    rows.resize(value.size() + 1);
    for (const Column& column : columns) {
      rows[0].emplace_back(column.heading);
      for (size_t row = 0; row < value.size(); ++row)
        rows[row + 1].push_back(cell(column.key, value[row][column.key]));
    }
  }
  printRows(rows);
  return 0;
}

Json toJson(rpc::ForkInfo::Reader fork) {
  Json labels = Json::object();
  for (auto label : fork.getLabels()) labels[label.getKey().cStr()] = label.getValue().cStr();
  bool running = fork.getFailure().size() == 0;
  return {{"id", fork.getId().cStr()},
          {"name", textOrNull(fork.getName())},
          {"template", fork.getTemplateName().cStr()},
          {"state", running ? "running" : "failed"},
          {"failure", textOrNull(fork.getFailure())},
          {"labels", labels},
          {"vmm_pid", running ? Json(fork.getVmmPid()) : Json()},
          {"supervisor_pid", running ? Json(fork.getSupervisorPid()) : Json()},
          {"age_ms", fork.getAgeMs()},
          {"expires_in_ms", fork.getExpiresInMs() != 0 ? Json(fork.getExpiresInMs()) : Json()},
          {"detached", fork.getDetached()},
          {"hit", fork.getHit()},
          {"lazy", fork.getLazy()}};
}

Json toJson(rpc::TemplateInfo::Reader info) {
  constexpr std::array STATES = {"unbuilt", "building", "cold", "loading", "warm", "failed"};
  return {{"name", info.getName().cStr()},
          {"state", STATES.at(static_cast<size_t>(info.getState()))},
          {"failure", textOrNull(info.getFailure())},
          {"image", textOrNull(info.getRecipe().getImage())},
          {"cpus", info.getRecipe().getCpus()},
          {"memory_bytes", info.getRecipe().getMemoryBytes()},
          {"disk_bytes", info.getRecipe().getDiskBytes()},
          {"snapshot", textOrNull(info.getSnapshot())},
          {"data_bytes", info.getDataBytes()},
          {"resident_bytes", info.getResidentBytes()},
          {"spares", info.getParkedSpares()},
          {"min_spares", info.getMinSpares()},
          {"max_spares", info.getMaxSpares()}};
}

Json toJson(rpc::Stats::Reader stats) {
  return {{"daemon_pid", stats.getDaemonPid()},
          {"vmm", textOrNull(stats.getVmm())},
          {"jailed", stats.getJailed()},
          {"pager", stats.getPager()},
          {"cgroups", stats.getCgroups()},
          {"forks", stats.getForks()},
          {"spares", stats.getParkedSpares()},
          {"queued", stats.getQueued()},
          {"budget_bytes", stats.getBudgetBytes()},
          {"reserved_bytes", stats.getReservedBytes()},
          {"hits", stats.getHits()},
          {"misses", stats.getMisses()},
          {"page_faults", stats.getPageFaults()},
          {"zero_pages", stats.getZeroPages()},
          {"copied_pages", stats.getCopiedPages()},
          {"premapped_pages", stats.getPremappedPages()},
          {"heap_allocated_bytes", stats.getHeapAllocatedBytes()},
          {"heap_resident_bytes", stats.getHeapResidentBytes()}};
}

template <typename List>
Json toJsonArray(List list) {
  Json array = Json::array();
  for (auto item : list) array.push_back(toJson(item));
  return array;
}

}  // namespace

int lsCommand(const Options& options) {
  Session session;
  return print(options, toJsonArray(session.wait(session.pool.listRequest().send()).getForks()),
               {{"ID", "id"},
                {"NAME", "name"},
                {"TEMPLATE", "template"},
                {"STATE", "state"},
                {"AGE", "age_ms"},
                {"EXPIRES", "expires_in_ms"},
                {"LABELS", "labels"}});
}

int inspectCommand(const Options& options) {
  Session session;
  return print(
      options,
      toJson(session.wait(session.client.find(options.subject).inspectRequest().send()).getInfo()));
}

int templatesCommand(const Options& options) {
  Session session;
  return print(options,
               toJsonArray(session.wait(session.pool.templatesRequest().send()).getTemplates()),
               {{"NAME", "name"},
                {"STATE", "state"},
                {"CPUS", "cpus"},
                {"MEMORY", "memory_bytes"},
                {"SHARED", "resident_bytes"},
                {"SPARES", "spares"},
                {"IMAGE", "image"}});
}

int statsCommand(const Options& options) {
  Session session;
  return print(options, toJson(session.wait(session.pool.statsRequest().send()).getStats()));
}

}  // namespace fcvm::cli
