#include "bench/report.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <sstream>

namespace fcvm::bench {

void Report::add(const std::string& name, const char* unit, double sample,
                 const std::string& baseline) {
  auto [row, isNew] = rows.try_emplace(name, Row{unit, baseline, {}});
  if (isNew) order.push_back(name);
  row->second.samples.push_back(sample);
}

// By nearest rank, so of fewer than 100 samples the p99 is the largest.
double Report::percentile(const std::string& name, size_t rank) const {
  std::vector<double> samples = rows.at(name).samples;
  std::ranges::sort(samples);
  return samples[(samples.size() * rank + 99) / 100 - 1];
}

std::string Report::table() const {
  std::ostringstream out;
  for (const auto& [key, value] : setting) out << key << ": " << value << '\n';
  out << std::fixed << std::setprecision(2) << std::left << '\n'
      << std::setw(40) << "CASE" << std::right << std::setw(9) << "P50" << std::setw(9) << "P99"
      << "  UNIT  RUNS  P50 AGAINST\n";
  for (const std::string& name : order) {
    const Row& row = rows.at(name);
    out << std::left << std::setw(40) << name << std::right << std::setw(9) << median(name)
        << std::setw(9) << percentile(name, 99) << std::setw(6) << row.unit << std::setw(6)
        << row.samples.size();
    if (rows.contains(row.baseline)) {
      double ratio = median(name) / median(row.baseline);
      out << "  " << (ratio < 0.5 ? "1/" : "") << (ratio < 0.5 ? 1 / ratio : ratio) << " x "
          << row.baseline;
    }
    out << '\n';
  }
  return out.str();
}

std::string Report::json() const {
  nlohmann::ordered_json out;
  for (const auto& [key, value] : setting) out[key] = value;
  for (const std::string& name : order) {
    const Row& row = rows.at(name);
    auto& entry = out["cases"].emplace_back(nlohmann::ordered_json{{"name", name},
                                                                   {"unit", row.unit},
                                                                   {"runs", row.samples.size()},
                                                                   {"p50", median(name)},
                                                                   {"p99", percentile(name, 99)}});
    if (!rows.contains(row.baseline)) continue;
    entry["baseline"] = row.baseline;
    entry["p50_ratio"] = median(name) / median(row.baseline);
  }
  return out.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace fcvm::bench
