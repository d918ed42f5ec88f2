// A sweep's finished runs, in CSV files that a kill or a person may have left in any state.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "apps/mnist_compare/experiments/sweep_rows.h"

namespace fwdgrad::apps {

/// The first sheet gets a run's row last, and a run has finished once it has that row. The rows of
/// any other run stay in the files until it has been run again, so that nothing is lost meanwhile.
class Ledger {
 public:
  /// Starts the files, or reads those that are there. Throws, and changes nothing, if they lack or
  /// repeat part of a finished run.
  Ledger(std::filesystem::path folder, std::vector<Sheet> sheets);

  /// Throws unless each finished run is among `runs`, and took `steps` unless it diverged.
  void require_from(std::span<const Run> runs, int64_t steps) const;

  /// Returns null unless `run` has been recorded.
  [[nodiscard]] const Outcome* find(const Run& run) const;

  /// Returns the outcome as the files have it, so that a resumed sweep sees the same digits.
  const Outcome& record(const Outcome& outcome);

  [[nodiscard]] std::vector<Outcome> outcomes() const;

 private:
  void read_row(const Sheet& sheet, const CsvRow& row, bool ended);
  [[noreturn]] void refuse(const Sheet& sheet, const Run& run, std::string_view fault) const;

  std::filesystem::path folder_;
  std::vector<Sheet> sheets_;
  std::vector<CsvLog> logs_;
  std::map<Run, Outcome> outcomes_;
  /// The runs that have some rows, but have not finished.
  std::set<Run> unfinished_;
};

}  // namespace fwdgrad::apps
