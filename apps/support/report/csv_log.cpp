#include "apps/support/report/csv_log.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <sstream>
#include <stdexcept>

#include "apps/support/byte_order_mark.h"
#include "apps/support/report/file_contents.h"
#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {
namespace {

std::vector<std::string> csv_fields(std::string_view line) {
  std::vector<std::string> fields;
  line = without_byte_order_mark(line);
  line.remove_suffix(line.ends_with('\r') ? 1 : 0);
  for (const auto field : std::views::split(line, ',')) {
    std::erase(fields.emplace_back(field.begin(), field.end()), '"');
  }
  return fields;
}

/// An earlier release's file may lack some of the `known` columns.
std::vector<std::string> checked_columns(std::string_view line,
                                         const std::vector<std::string>& known) {
  auto columns = csv_fields(line);
  if (columns.size() < 2 || line.find('\r') < line.size() - 1) {
    throw std::runtime_error(
        "it is not a header with commas between the columns. Save the file as UTF-8 CSV, with "
        "commas and decimal points");
  }
  for (const auto& column : columns) {
    if (std::ranges::count(known, column) == 0 || std::ranges::count(columns, column) > 1) {
      throw std::runtime_error(fmt::format("the column {:?} is unknown or repeated", column));
    }
  }
  return columns;
}

CsvRow csv_row(std::vector<std::string> fields, const std::vector<std::string>& columns) {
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

/// Whether `line` may be what a kill or a power cut left of a row, and is not a person's note.
bool may_be_cut_row(std::string_view line, size_t columns) {
  using namespace std::string_view_literals;
  return csv_fields(line).size() < columns &&
         line.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+-.,\0"sv) ==
             std::string::npos;
}

}  // namespace

CsvLog::CsvLog(std::filesystem::path path, std::string_view header, const Reader& read)
    : path_(std::move(path)), columns_(csv_fields(header)) {
  scan([&](const CsvRow& row, bool ended) {
    read(row, ended);
    return false;
  });
}

std::string CsvLog::scan(const std::function<bool(const CsvRow&, bool)>& keep) {
  const auto text = std::filesystem::exists(path_) ? read_bytes(path_) : "";
  if (fmt::to_string(fmt::join(columns_, ",")).starts_with(text)) {
    return "";
  }
  started_ = true;
  ends_with_line_ = text.ends_with('\n');
  std::istringstream lines(text);
  std::string kept;
  size_t number = 0;
  try {
    for (std::string line; std::getline(lines, line);) {
      const bool ended = !lines.eof();
      if (++number == 1) {
        columns_ = checked_columns(line, columns_);
      } else if (line.find_first_not_of(", \"\r") == std::string::npos ||
                 (!ended && may_be_cut_row(line, columns_.size())) ||
                 !keep(csv_row(csv_fields(line), columns_), ended)) {
        continue;
      }
      kept += line + '\n';
    }
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("cannot carry on from line {} of {:?}: {}", number,
                                         path_.string(), error.what()));
  }
  return kept;
}

void CsvLog::start() {
  if (!started_) {
    replace_file(path_, fmt::format("{}\n", fmt::join(columns_, ",")));
    started_ = true;
  }
}

void CsvLog::append(std::span<const CsvRow> rows,
                    const std::function<bool(const CsvRow&)>& replaces) {
  const bool extends = ends_with_line_ && !replaces;
  auto text = extends ? "" : scan([&](const CsvRow& row, bool /*ended*/) {
    return !(replaces && replaces(row));
  });
  for (const auto& row : rows) {
    for (const auto& column : columns_) {
      text += row.at(column) + (&column == &columns_.back() ? '\n' : ',');
    }
  }
  if (extends) {
    OutputFile file(path_, OutputFile::Mode::kExtend);
    file.append(text);
    file.sync();
  } else {
    replace_file(path_, text);
    ends_with_line_ = true;
  }
}

}  // namespace fwdgrad::apps
