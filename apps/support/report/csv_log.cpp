#include "apps/support/report/csv_log.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <sstream>
#include <stdexcept>

#include "apps/support/report/file_contents.h"
#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {
namespace {

std::vector<std::string> csv_fields(std::string_view line) {
  std::vector<std::string> fields;
  line.remove_suffix(line.ends_with('\r') ? 1 : 0);
  for (const auto field : std::views::split(line, ',')) {
    fields.emplace_back(field.begin(), field.end());
  }
  return fields;
}

/// An earlier release's file may lack some of the `known` columns.
std::vector<std::string> checked_columns(std::string_view line,
                                         const std::vector<std::string>& known) {
  auto columns = csv_fields(line);
  for (const auto& column : columns) {
    if (std::ranges::find(known, column) == known.end()) {
      throw std::runtime_error(fmt::format("the column {:?} is unknown", column));
    }
  }
  return columns;
}

CsvRow csv_row(std::string_view line, const std::vector<std::string>& columns) {
  auto fields = csv_fields(line);
  if (fields.size() != columns.size()) {
    throw std::runtime_error(
        fmt::format("it has {} fields, but the header has {}", fields.size(), columns.size()));
  }
  CsvRow row;
  for (size_t i = 0; i < fields.size(); ++i) {
    row[columns[i]] = std::move(fields[i]);
  }
  return row;
}

}  // namespace

CsvLog::CsvLog(std::filesystem::path path, std::string_view header,
               const std::function<bool(const CsvRow&)>& keep)
    : path_(std::move(path)), columns_(csv_fields(header)) {
  const auto text = std::filesystem::exists(path_) ? read_bytes(path_) : "";
  std::istringstream lines(text);
  std::string kept;
  size_t number = 0;
  try {
    for (std::string line; std::getline(lines, line) && !lines.eof();) {
      if (++number == 1) {
        columns_ = checked_columns(line, columns_);
      }
      if (number == 1 || keep(csv_row(line, columns_))) {
        kept += line + '\n';
      }
    }
    if (number == 0 && !header.starts_with(text)) {
      throw std::runtime_error("it is not a header");
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("cannot carry on from line {} of {:?}: {}",
                                         std::max<size_t>(number, 1), path_.string(),
                                         error.what()));
  }
  if (number == 0) {
    replace_file(path_, fmt::format("{}\n", header));
  } else if (kept != text) {
    replace_file(path_, kept);
  }
}

void CsvLog::append(std::span<const CsvRow> rows) {
  std::string text;
  for (const auto& row : rows) {
    for (const auto& column : columns_) {
      text += row.at(column) + (&column == &columns_.back() ? '\n' : ',');
    }
  }
  OutputFile file(path_, OutputFile::Mode::kExtend);
  file.append(text);
  file.sync();
}

}  // namespace fwdgrad::apps
