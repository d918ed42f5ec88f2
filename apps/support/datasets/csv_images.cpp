#include "apps/support/datasets/csv_images.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "apps/support/byte_order_mark.h"
#include "apps/support/datasets/csv_row.h"
#include "apps/support/datasets/gzip_reader.h"

namespace fwdgrad::apps {
namespace {

constexpr size_t kMaxLinesAboveData = 20;

struct CsvLine {
  int64_t number;
  std::string text;

  [[nodiscard]] CsvFields fields() const { return split_csv_row(text, csv_separator(text)); }
};

/// The lines of a file that hold more than separators. They may end in LF, CRLF or CR.
class CsvLines {
 public:
  explicit CsvLines(const std::filesystem::path& path) : file_(path) {
    check_size(std::filesystem::is_regular_file(path) ? std::filesystem::file_size(path) : 0);
    refill();
    rest_ = without_byte_order_mark(rest_);
    if (rest_.starts_with("\xff\xfe") || rest_.starts_with("\xfe\xff")) {
      file_.fail("it is UTF-16 text; save it as UTF-8");
    } else if (rest_.starts_with("PK\x03\x04")) {
      file_.fail("it is a zip archive or a workbook; unpack it, or save it as CSV");
    } else if (rest_.starts_with('<')) {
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
      check_size(bytes_ += rest_.size());
    }
    return !rest_.empty();
  }

  std::string take_line() {
    const auto ends_line = [](char c) { return c == '\n' || c == '\r'; };
    std::string text;
    while (refill() && !ends_line(rest_.front())) {
      const std::string_view part(rest_.begin(), std::ranges::find_if(rest_, ends_line));
      text += part;
      rest_.remove_prefix(part.size());
      if (text.size() > kMaxCsvLineBytes) {
        file_.fail(fmt::format("line {} is longer than the limit of {} MiB", count_,
                               kMaxCsvLineBytes >> 20));
      }
    }
    for (const char end : {'\r', '\n'}) {
      rest_.remove_prefix(refill() && rest_.front() == end ? 1 : 0);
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
  CsvTable(std::filesystem::path path, const CsvLine& model, const CsvFields& header)
      : path_(std::move(path)),
        model_line_(model.number),
        separator_(csv_separator(model.text)),
        first_(first_filled(model.fields())),
        end_(model.fields().size()),
        label_(first_) {
    for (size_t column = header.empty() ? first_ : 0; column < end_; ++column) {
      if (header.empty() || !names_index(header[column])) {
        pixels_.push_back(column);
      }
    }
    choose_label(header);
  }

  void add(const CsvLine& line) {
    const auto row = split_csv_row(line.text, separator_);
    if (row.size() != end_ || first_filled(row) != first_) {
      refuse_file(path_, fmt::format("line {} fills columns {} to {}, but line {} fills {} to {}",
                                     line.number, first_filled(row) + 1, row.size(), model_line_,
                                     first_ + 1, end_));
    }
    const auto read = [&](size_t column, std::string_view kind, int32_t largest) {
      const double value = csv_number(row[column]).value_or(-1);
      if (value < 0 || value > largest || value != static_cast<int32_t>(value)) {
        refuse_file(
            path_,
            fmt::format("line {}, column {} has {:?}, but a {} is a whole number from 0 to {}",
                        line.number, column + 1, row[column].substr(0, 30), kind, largest));
      }
      return static_cast<int32_t>(value);
    };
    images_.labels.push_back(read(label_, "label", kMaxLabel));
    for (const size_t column : pixels_) {
      images_.pixels.push_back(static_cast<uint8_t>(read(column, "pixel", 255)));
    }
  }

  LabelledImages finish() && {
    if (images_.pixels.empty()) {
      refuse_file(path_, "it has no row with a label and pixels");
    }
    check_labels();
    const int64_t pixels = images_.pixels_each();
    const int64_t side = std::llround(std::sqrt(pixels));
    images_.shape = side * side == pixels ? std::vector{side, side} : std::vector{pixels};
    return std::move(images_);
  }

 private:
  /// The label is the header's one column that is not a pixel or an index, or else the first. A
  /// pixel's name has a number in it, or is one of many without.
  void choose_label(const CsvFields& header) {
    auto words = pixels_;
    std::erase_if(words, [&](size_t column) {
      return header.empty() || header[column].find_first_of("0123456789") != std::string::npos;
    });
    // pandas numbers a column of labels that it has put after the pixels from 0 again.
    if (words.empty() && !header.empty() && header.back() == "0") {
      words = {header.size() - 1};
    }
    if (words.size() > 1 && 2 * words.size() < pixels_.size()) {
      refuse_file(path_, fmt::format("neither {:?} nor {:?} is a pixel's name, but only one can be "
                                     "the label; remove the other",
                                     header[words[0]], header[words[1]]));
    }
    const auto named =
        std::ranges::find_if(words, [&](size_t i) { return names_label(header[i]); });
    label_named_ = named != words.end();
    label_set_apart_ = words.size() == 1;
    if (!pixels_.empty()) {
      label_ = label_named_ ? *named : (label_set_apart_ ? words : pixels_).front();
    }
    std::erase(pixels_, label_);
    for (size_t i = 0; !header.empty() && i < pixels_.size(); ++i) {
      images_.names.emplace_back(header[pixels_[i]]);
    }
  }

  /// Unless the column is named as the label, its values must not look like a pixel's or an
  /// index's.
  void check_labels() const {
    const auto& labels = images_.labels;
    const size_t rows = labels.size();
    std::map<int32_t, size_t> counts;
    size_t most = 0;
    for (const int32_t label : labels) {
      most = std::max(most, ++counts[label]);
    }
    const bool constant = label_set_apart_ ? most == rows : 100 * most > 95 * rows;
    // One example of each digit is no index, unless the other columns are a square and one more.
    const bool in_order = std::ranges::is_sorted(labels) && labels.back() > 9 &&
                          std::cmp_equal(labels.back() - labels.front() + 1, rows);
    const size_t side = std::llround(std::sqrt(pixels_.size()));
    const bool one_over = side > 1 && pixels_.size() == (side * side) + 1;
    const bool index = most == 1 && (in_order || one_over || rows > 256);
    if (!label_named_ && rows > 1 && (constant || index)) {
      refuse_file(path_, fmt::format("column {} would be the label, but it {}. If the file has "
                                     "labels, name their column \"label\" in a header",
                                     label_ + 1,
                                     constant ? "is almost constant, as a corner pixel is"
                                              : "counts the rows, as an index does"));
    }
  }

  std::filesystem::path path_;
  int64_t model_line_;
  char separator_;
  size_t first_;
  size_t end_;
  size_t label_;
  std::vector<size_t> pixels_;
  /// Whether the header sets the label's column apart from the pixels, and calls it a label.
  bool label_set_apart_ = false;
  bool label_named_ = false;
  LabelledImages images_;
};

}  // namespace

LabelledImages read_csv_images(const std::filesystem::path& path) {
  CsvLines lines(path);
  // The lines before the first example, and for each width the last of them that is a header.
  std::vector<CsvLine> top;
  std::map<size_t, size_t> headers;
  auto line = lines.next();
  for (; line && top.size() < kMaxLinesAboveData; line = lines.next()) {
    const auto row = line->fields();
    const auto kind = csv_header_kind(row);
    if (is_all_numbers(row) && (kind == CsvHeader::kNo || headers.contains(row.size()))) {
      break;
    }
    if (kind == CsvHeader::kAmbiguous) {
      refuse_file(path, fmt::format("line {} counts up from 0, so it may be a header or an image; "
                                    "remove it if it is a header, or else put a header above it",
                                    line->number));
    } else if (kind == CsvHeader::kYes) {
      headers[row.size()] = top.size();
    }
    top.push_back(*line);
  }
  if (!line && top.empty()) {
    refuse_file(path, "it is empty");
  }

  const auto& model = line ? *line : top.back();
  const size_t width = model.fields().size();
  const bool has_header = headers.contains(width);
  CsvTable table(path, model, has_header ? top[headers[width]].fields() : CsvFields{});
  // Any line that may be a damaged example is read as one, so that its fault is reported.
  for (const auto& above : std::span(top).subspan(has_header ? headers[width] + 1 : 0)) {
    if (has_header || !is_csv_title(above.text) || above.fields().size() == width) {
      table.add(above);
    }
  }
  for (; line; line = lines.next()) {
    table.add(*line);
  }
  return std::move(table).finish();
}

}  // namespace fwdgrad::apps
