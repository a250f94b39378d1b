#pragma once

#include <map>
#include <string>
#include <vector>

namespace fcvm::bench {

// Collects measurements, in the order of their first mention.
class Report {
 public:
  void describe(const std::string& key, const std::string& value) {
    setting.emplace_back(key, value);
  }
  // `baseline` names the row that this one is shown as a ratio of.
  void add(const std::string& name, const char* unit, double sample,
           const std::string& baseline = "");
  double median(const std::string& name) const { return percentile(name, 50); }

  std::string table() const;
  std::string json() const;

 private:
  struct Row {
    std::string unit;
    std::string baseline;
    std::vector<double> samples;
  };

  double percentile(const std::string& name, size_t rank) const;

  std::vector<std::pair<std::string, std::string>> setting;
  std::vector<std::string> order;
  std::map<std::string, Row> rows;
};

}  // namespace fcvm::bench
