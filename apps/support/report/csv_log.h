// CSV files that grow by whole rows, and that a later process can carry on.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fwdgrad::apps {

/// Fields by their column's name. Each is a number or one of our own words, so none needs quoting.
using CsvRow = std::map<std::string, std::string, std::less<>>;

class CsvLog {
 public:
  /// Starts the file with `header` if it is missing or empty. Otherwise offers its rows to `keep`,
  /// and drops those refused, and a last line that was cut short. The file keeps its own columns.
  /// If it is damaged or `keep` throws, throws with the line's number, and changes nothing.
  CsvLog(std::filesystem::path path, std::string_view header,
         const std::function<bool(const CsvRow&)>& keep);

  /// Returns once the rows are on the disk. If it throws, none of them is.
  void append(std::span<const CsvRow> rows);

 private:
  std::filesystem::path path_;
  std::vector<std::string> columns_;
};

}  // namespace fwdgrad::apps
