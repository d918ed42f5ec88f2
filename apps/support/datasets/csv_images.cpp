#include "apps/support/datasets/csv_images.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include "apps/support/datasets/csv_row.h"
#include "apps/support/datasets/gzip_reader.h"

namespace fwdgrad::apps {
namespace {

constexpr size_t kMaxLinesAboveData = 20;

struct CsvLine {
  int64_t number;
  std::string text;
};

/// The lines of a file that hold more than separators. They may end in LF, CRLF or CR.
class CsvLines {
 public:
  explicit CsvLines(const std::filesystem::path& path) : file_(path) {
    if (std::filesystem::is_regular_file(path)) {
      check_size(std::filesystem::file_size(path));
    }
    refill();
    if (rest_.starts_with("\xff\xfe") || rest_.starts_with("\xfe\xff")) {
      file_.fail("it is UTF-16 text; save it as UTF-8");
    }
    if (rest_.starts_with("PK\x03\x04")) {
      file_.fail("it is a zip archive or a workbook; unpack it, or save it as CSV");
    }
    if (rest_.starts_with("\xef\xbb\xbf")) {
      rest_.remove_prefix(3);
    }
    if (rest_.starts_with('<')) {
      file_.fail("it looks like a web page, not a CSV file");
    }
  }

  std::optional<CsvLine> next() {
    while (refill()) {
      CsvLine line{.number = ++count_, .text = take_line()};
      if (line.text.find_first_not_of(",;\t \"") != std::string::npos) {
        return line;
      }
    }
    return std::nullopt;
  }

 private:
  void check_size(uint64_t bytes) const {
    if (bytes > kMaxCsvBytes) {
      file_.fail(fmt::format("it is larger than the limit of {} GiB", kMaxCsvBytes >> 30));
    }
  }

  /// Returns whether any text is left.
  bool refill() {
    if (rest_.empty()) {
      rest_ = {block_.data(), file_.read(std::as_writable_bytes(std::span(block_)))};
      bytes_ += rest_.size();
      check_size(bytes_);
    }
    return !rest_.empty();
  }

  bool skip(char wanted) {
    const bool found = refill() && rest_.front() == wanted;
    rest_.remove_prefix(found ? 1 : 0);
    return found;
  }

  std::string take_line() {
    std::string text;
    while (refill() && !skip('\n')) {
      if (skip('\r')) {
        skip('\n');
        break;
      }
      const size_t length =
          std::ranges::find_if(rest_, [](char c) { return c == '\n' || c == '\r'; }) -
          rest_.begin();
      text += rest_.substr(0, length);
      rest_.remove_prefix(length);
      if (text.size() > kMaxCsvLineBytes) {
        file_.fail(fmt::format("line {} is longer than the limit of {} MiB", count_,
                               kMaxCsvLineBytes >> 20));
      }
    }
    return text;
  }

  GzipReader file_;
  std::string block_ = std::string(GzipReader::kBlockBytes, '\0');
  std::string_view rest_;
  uint64_t bytes_ = 0;
  int64_t count_ = 0;
};

/// Gathers rows that all have the separator and the columns of one model row.
class CsvTable {
 public:
  CsvTable(std::filesystem::path path, const CsvLine& model)
      : path_(std::move(path)), model_line_(model.number), separator_(csv_separator(model.text)) {
    const auto row = split(model);
    first_ = first_value_ = label_ = first_filled(row);
    end_ = row.size();
  }

  /// Takes the lines before the first row of numbers. Those above a header are titles. Any other
  /// that may be a damaged example is read as one, so that its fault is reported.
  void add_top(std::span<const CsvLine> lines) {
    const auto is_header = [&](const CsvLine& line) {
      const auto row = split(line);
      return row.size() == end_ && csv_header_kind(row) == CsvHeader::kYes;
    };
    const auto header = std::ranges::find_if(lines | std::views::reverse, is_header).base();
    const bool has_header = header != lines.begin();
    if (has_header) {
      use_header(split(*std::prev(header)));
    }
    for (const auto& line : std::span(header, lines.end())) {
      if (has_header || !is_csv_title(line.text) || split(line).size() == end_) {
        add(line);
      }
    }
  }

  void add(const CsvLine& line) {
    const auto row = split(line);
    if (row.size() != end_ || first_filled(row) != first_) {
      refuse_file(path_, fmt::format("line {} fills columns {} to {}, but line {} fills {} to {}",
                                     line.number, first_filled(row) + 1, row.size(), model_line_,
                                     first_ + 1, end_));
    }
    for (size_t column = first_value_; column < end_; ++column) {
      const bool is_label = column == label_;
      const int32_t largest = is_label ? kMaxLabel : 255;
      const double value = csv_number(row[column]).value_or(-1);
      if (value < 0 || value > largest || value != static_cast<int32_t>(value)) {
        refuse_file(
            path_,
            fmt::format("line {}, column {} has {:?}, but a {} is a whole number from 0 to {}",
                        line.number, column + 1, row[column].substr(0, 30),
                        is_label ? "label" : "pixel", largest));
      }
      if (is_label) {
        images_.labels.push_back(static_cast<int32_t>(value));
      } else {
        images_.pixels.push_back(static_cast<uint8_t>(value));
      }
    }
  }

  LabelledImages finish() && {
    if (images_.pixels.empty()) {
      refuse_file(path_, "it has no row with a label and pixels");
    }
    const int64_t pixels = images_.pixels_each();
    const int64_t side = std::llround(std::sqrt(pixels));
    images_.shape = side * side == pixels ? std::vector{side, side} : std::vector{pixels};
    return std::move(images_);
  }

 private:
  [[nodiscard]] CsvFields split(const CsvLine& line) const {
    return split_csv_row(line.text, separator_);
  }

  void use_header(const CsvFields& names) {
    while (first_value_ < end_ && names_index(names[first_value_])) {
      ++first_value_;
    }
    const size_t named = std::ranges::find_if(names, names_label) - names.begin();
    // Where the model row leaves the label empty, reading that column reports it.
    first_value_ = std::min(first_value_, named);
    label_ = named < end_ ? named : first_value_;
    for (size_t column = first_value_; column < end_; ++column) {
      if (column != label_) {
        images_.names.emplace_back(names[column]);
      }
    }
  }

  std::filesystem::path path_;
  int64_t model_line_;
  char separator_;
  /// Columns. Before `first_` they are empty, and from there to `first_value_` an index.
  size_t first_ = 0;
  size_t first_value_ = 0;
  size_t label_ = 0;
  size_t end_ = 0;
  LabelledImages images_;
};

CsvFields split_alone(const CsvLine& line) {
  return split_csv_row(line.text, csv_separator(line.text));
}

/// Returns whether the examples start at `line`, given the lines `above` it.
bool starts_examples(const std::filesystem::path& path, const CsvLine& line,
                     std::span<const CsvLine> above) {
  const auto row = split_alone(line);
  if (!is_all_numbers(row)) {
    return false;
  }
  const auto kind = csv_header_kind(row);
  const bool below_header = std::ranges::any_of(above, [&](const CsvLine& earlier) {
    const auto names = split_alone(earlier);
    return names.size() == row.size() && csv_header_kind(names) == CsvHeader::kYes;
  });
  if (kind == CsvHeader::kAmbiguous && !below_header) {
    refuse_file(path, fmt::format("line {} counts up from 0, so it may be a header or an image; "
                                  "remove it if it is a header, or else put a header above it",
                                  line.number));
  }
  return below_header || kind == CsvHeader::kNo;
}

}  // namespace

LabelledImages read_csv_images(const std::filesystem::path& path) {
  CsvLines lines(path);
  std::vector<CsvLine> top;
  auto line = lines.next();
  while (line && top.size() < kMaxLinesAboveData && !starts_examples(path, *line, top)) {
    top.push_back(std::move(*line));
    line = lines.next();
  }
  if (!line && top.empty()) {
    refuse_file(path, "it is empty");
  }

  CsvTable table(path, line ? *line : top.back());
  table.add_top(top);
  for (; line; line = lines.next()) {
    table.add(*line);
  }
  return std::move(table).finish();
}

}  // namespace fwdgrad::apps
