// Runs mnist_compare, as a user would.
#pragma once

#include "support/workplace.h"

namespace fwdgrad::testing {

/// Reads a CSV, less any timings.
inline std::vector<Row> timeless_rows(const fs::path& path) {
  auto rows = read_rows(path);
  for (auto& row : rows) {
    row.erase("train_seconds");
  }
  return rows;
}

/// A folder to run mnist_compare in. It holds a tiny data set in `tiny`.
class ComparePlace : public Workplace {
 public:
  ComparePlace() : Workplace("mnist_compare") { write_tiny_dataset(folder / "tiny"); }

  /// Runs into a new output folder, and returns the rows of results.csv without their timings.
  std::vector<Row> results(const std::string& flags, Words more = {}) {
    out = folder / ("out" + std::to_string(++runs_));
    more.insert(more.end(), {"--out", out});
    output(flags, more);
    return timeless_rows(out / "results.csv");
  }

  /// The latest output folder.
  fs::path out;

 private:
  int runs_ = 0;
};

}  // namespace fwdgrad::testing
