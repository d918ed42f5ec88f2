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
  /// Also takes whether the row's line has its end. Without one, its last field may be cut short.
  using Reader = std::function<void(const CsvRow& row, bool ended)>;

  /// Gives `read` the rows of the file, if there is one, and changes nothing. A byte-order mark,
  /// CRLF, quotes and empty rows are allowed, as a spreadsheet saves them. If the file is damaged
  /// or `read` throws, throws with the line's number.
  CsvLog(std::filesystem::path path, std::string_view header, const Reader& read);

  /// Whether the file has a header. If so, it keeps its own columns.
  [[nodiscard]] bool started() const { return started_; }
  /// Writes the header, unless there is one.
  void start();

  /// Adds `rows` to a started file, in place of those for which `replaces` holds and of a last line
  /// that was cut short. Returns once they are on the disk. If it throws, nothing has changed.
  void append(std::span<const CsvRow> rows,
              const std::function<bool(const CsvRow&)>& replaces = {});

 private:
  /// Returns the header and the whole rows for which `keep` holds.
  std::string scan(const std::function<bool(const CsvRow&, bool)>& keep);

  std::filesystem::path path_;
  std::vector<std::string> columns_;
  bool started_ = false;
  bool ends_with_line_ = true;
};

}  // namespace fwdgrad::apps
