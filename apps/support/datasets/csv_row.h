// One line of a table of numbers, as spreadsheets, pandas, NumPy and R write it.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

namespace fwdgrad::apps {

/// The fields of a line, without their quotes and padding, and without empty ones at the end.
/// They point into the line.
using CsvFields = std::vector<std::string_view>;

/// Returns the first of tab, semicolon and comma that `line` has outside quotes, or else a space.
char csv_separator(std::string_view line);

CsvFields split_csv_row(std::string_view line, char separator);

/// Reads `5`, `5.0`, `5,0` or `5e+00`. Anything else, or a number that is not finite, gives none.
std::optional<double> csv_number(std::string_view field);

/// Returns the position of the first field that is not empty.
size_t first_filled(const CsvFields& row);

/// Returns whether `row` could be a label and pixels.
bool is_all_numbers(const CsvFields& row);

/// Returns whether `line` is prose, and could not be what is left of a row of numbers.
bool is_csv_title(std::string_view line);

enum class CsvHeader : unsigned char { kNo, kYes, kAmbiguous };

/// Returns whether `row` names columns: by words, or as pandas does by 0, 1, 2 and so on.
CsvHeader csv_header_kind(const CsvFields& row);

bool names_label(std::string_view name);
bool names_index(std::string_view name);

}  // namespace fwdgrad::apps
