#include "apps/support/report/table.h"

#include <fmt/format.h>

#include <algorithm>

namespace fwdgrad::apps {

std::string format_table(const Table& table, size_t left_columns) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < widths.size(); ++i) {
      widths[i] = std::max(widths[i], row.at(i).size());
    }
  }

  std::string text;
  for (const auto& row : table) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (size_t i = 1; i < widths.size(); ++i) {
      text += i < left_columns ? fmt::format("  {:<{}}", row[i], widths[i])
                               : fmt::format("  {:>{}}", row[i], widths[i]);
    }
    const size_t length = text.size();
    text.erase(text.find_last_not_of(' ') + 1);
    if (&row == &table.front()) {
      text += '\n' + std::string(length, '-');
    }
    text += '\n';
  }
  return text;
}

}  // namespace fwdgrad::apps
