#include "apps/support/datasets/csv_row.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <regex>
#include <set>
#include <string>

namespace fwdgrad::apps {
namespace {

size_t find_unquoted(std::string_view text, char wanted) {
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == wanted && !quoted) {
      return i;
    }
    quoted = quoted != (text[i] == '"');
  }
  return text.size();
}

std::string_view without_padding(std::string_view text) {
  const auto is_padding = [](char c) { return c == ' ' || c == '\t'; };
  while (!text.empty() && is_padding(text.front())) {
    text.remove_prefix(1);
  }
  while (!text.empty() && is_padding(text.back())) {
    text.remove_suffix(1);
  }
  return text;
}

std::string_view without_quotes(std::string_view field) {
  // OpenML's exports put labels in single quotes.
  const bool quoted = field.size() >= 2 && (field.front() == '"' || field.front() == '\'') &&
                      field.back() == field.front();
  return quoted ? without_padding(field.substr(1, field.size() - 2)) : field;
}

template <typename Number>
bool parse_whole_field(std::string_view field, Number& value) {
  const char* const end = std::to_address(field.end());
  const auto result = std::from_chars(std::to_address(field.begin()), end, value);
  return result.ec == std::errc{} && result.ptr == end;
}

/// Judges a row whose `numbers`, two or more, may be column numbers beside the other `names`.
CsvHeader numbered_header_kind(std::vector<double> numbers, const CsvFields& names) {
  // Labels and pixels that pandas has joined are each numbered from 0. In a row too short for a
  // real image, this is more likely an example.
  if (numbers.size() > 64 && numbers[0] == 0 && numbers[1] == 0) {
    numbers.erase(numbers.begin());
  } else if (numbers.size() > 64 && numbers.back() == 0) {
    numbers.pop_back();
  }
  const auto skips = [](double a, double b) { return b != a + 1; };
  if (numbers[0] > 1 || std::ranges::adjacent_find(numbers, skips) != numbers.end()) {
    return CsvHeader::kNo;
  }
  if (numbers.back() > 255 || std::ranges::any_of(names, names_label)) {
    return CsvHeader::kYes;
  }
  if (numbers[0] != 0 || !std::ranges::all_of(names, names_index)) {
    return CsvHeader::kNo;
  }
  return names.empty() ? CsvHeader::kAmbiguous : CsvHeader::kYes;
}

}  // namespace

char csv_separator(std::string_view line) {
  line = without_padding(line);
  for (const char separator : {'\t', ';', ','}) {
    if (find_unquoted(line, separator) < line.size()) {
      return separator;
    }
  }
  return ' ';
}

CsvFields split_csv_row(std::string_view line, char separator) {
  CsvFields row;
  while (!line.empty()) {
    const size_t end = find_unquoted(line, separator);
    if (end > 0 || separator != ' ') {  // Several spaces are one separator.
      row.push_back(without_quotes(without_padding(line.substr(0, end))));
    }
    line.remove_prefix(std::min(end + 1, line.size()));
  }
  while (!row.empty() && row.back().empty()) {
    row.pop_back();
  }
  return row;
}

std::optional<double> csv_number(std::string_view field) {
  if (int whole = 0; parse_whole_field(field, whole)) {
    return whole;
  }
  std::string text(field);
  std::ranges::replace(text, ',', '.');
  if (double value = 0; parse_whole_field(text, value) && std::isfinite(value)) {
    return value;
  }
  return std::nullopt;
}

size_t first_filled(const CsvFields& row) {
  return std::ranges::find_if(row, [](auto field) { return !field.empty(); }) - row.begin();
}

bool is_all_numbers(const CsvFields& row) {
  const size_t first = first_filled(row);
  return row.size() >= first + 2 &&
         std::all_of(row.begin() + static_cast<ptrdiff_t>(first), row.end(),
                     [](auto field) { return csv_number(field).has_value(); });
}

bool is_csv_title(std::string_view line) {
  const auto row = split_csv_row(line, csv_separator(line));
  const auto is_number = [](auto field) { return csv_number(field).has_value(); };
  const auto are_letters = [](unsigned char a, unsigned char b) {
    return (a > 127 || std::isalpha(a) != 0) && (b > 127 || std::isalpha(b) != 0);
  };
  return std::ranges::adjacent_find(line, are_letters) != line.end() &&
         !is_number(row[first_filled(row)]) &&
         2 * std::ranges::count_if(row, is_number) <= std::ssize(row);
}

CsvHeader csv_header_kind(const CsvFields& row) {
  std::vector<double> numbers;
  CsvFields names;
  for (const auto field : row) {
    if (const auto number = csv_number(field)) {
      numbers.push_back(*number);
    } else {
      names.push_back(field);
    }
  }
  if (numbers.empty()) {
    // A row of NaN or #REF! is a lost example.
    std::erase(names, "");
    const bool distinct = 2 * std::set(names.begin(), names.end()).size() > names.size();
    return distinct ? CsvHeader::kYes : CsvHeader::kNo;
  }
  return numbers.size() < 2 ? CsvHeader::kNo : numbered_header_kind(std::move(numbers), names);
}

bool names_label(std::string_view name) {
  static const std::regex names("labels?|class|target|digit", std::regex::icase);
  return std::regex_match(name.begin(), name.end(), names);
}

bool names_index(std::string_view name) {
  // R calls a column without a name X, or ...1.
  static const std::regex names(R"(((image|img|row|sample)[-_ .]?)?(id|idx|index)|X|\.\.\.1)",
                                std::regex::icase);
  return name.empty() || name.starts_with("Unnamed: ") ||
         std::regex_match(name.begin(), name.end(), names);
}

}  // namespace fwdgrad::apps
