// Runs a built app, as a user would.
#pragma once

#include <map>
#include <sstream>

#include "apps/support/report/process.h"
#include "support/files.h"

namespace fwdgrad::testing {

using Words = std::vector<std::string>;
using Row = std::map<std::string, std::string>;

inline Words split(const std::string& text, char separator) {
  Words words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) {
    words.push_back(word);
  }
  return words;
}

/// Reads a CSV with a header and no quotes.
inline std::vector<Row> read_rows(const fs::path& path) {
  const auto lines = split(read_file(path), '\n');
  const auto header = split(lines.at(0), ',');
  std::vector<Row> rows(lines.size() - 1);
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto fields = split(lines[i + 1] + ',', ',');  // The last may be empty.
    if (fields.size() != header.size()) {
      FAIL("this line does not fit the header: " << lines[i + 1]);
    }
    for (size_t j = 0; j < header.size(); ++j) {
      rows[i][header[j]] = fields[j];
    }
  }
  return rows;
}

/// An empty folder to run one app in.
class Workplace {
 public:
  explicit Workplace(const char* app) : program_(fs::path(FWDGRAD_APPS) / app) {}

  [[nodiscard]] Words command(const std::string& flags, const Words& more = {}) const {
    Words words = split(flags, ' ');
    words.insert(words.begin(), program_);
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }

  [[nodiscard]] apps::ProcessResult run(const std::string& flags, const Words& more = {}) const {
    return apps::run_process(command(flags, more), folder.path());
  }

  /// Returns the output of a run that must succeed.
  // NOLINTNEXTLINE(modernize-use-nodiscard): often success is all that matters.
  std::string output(const std::string& flags, const Words& more = {}) const {
    const auto result = run(flags, more);
    CAPTURE(flags, result.output);
    REQUIRE(result.succeeded);
    return result.output;
  }

  void require_refused(const std::string& flags, const std::string& cause) const {
    const auto result = run(flags);
    CAPTURE(flags, result.output);
    REQUIRE_FALSE(result.succeeded);
    REQUIRE(split(result.output, '\n').size() == 1);
    REQUIRE_THAT(result.output, ContainsSubstring(cause));
    REQUIRE_FALSE(fs::exists(folder / "results"));
  }

  TemporaryFolder folder;

 private:
  fs::path program_;
};

}  // namespace fwdgrad::testing
