// The files that a sweep leaves, and from which it resumes. docs/formats.md gives their formats.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "apps/mnist_compare/experiments/sweep_rows.h"
#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {

/// The version of all files in the folder. settings.toml records it.
inline constexpr int kSweepFormatVersion = 1;

/// Finished runs, in some CSV files. The first of those gets a run's row last, and a run without
/// that row is dropped from the others, so a kill at any moment leaves nothing half recorded.
class Ledger {
 public:
  /// Starts the files, or reads those that are there.
  Ledger(const std::filesystem::path& folder, std::vector<Sheet> sheets);

  /// Returns null unless `run` has been recorded.
  [[nodiscard]] const Outcome* find(const Run& run) const;

  /// Returns the outcome as the files have it, so that a resumed sweep sees the same digits.
  const Outcome& record(const Outcome& outcome);

  [[nodiscard]] std::vector<Outcome> outcomes() const;

 private:
  std::vector<Sheet> sheets_;
  std::vector<CsvLog> logs_;
  std::map<Run, Outcome> outcomes_;
};

struct FolderOptions {
  /// The text of settings.toml.
  std::string_view settings;
  bool tuned = false;
  bool diagnosed = false;
  /// Whether to carry on from what the folder holds. The caller checks its settings.
  bool resume = false;
};

class SweepFolder {
 public:
  /// Throws, and changes nothing, if `folder` holds any of a sweep's files and is not resumed. Lock
  /// the folder first.
  SweepFolder(std::filesystem::path folder, const FolderOptions& options);

  /// Returns the folder's settings.toml, if a sweep has been started there.
  static std::optional<std::filesystem::path> settings_in(const std::filesystem::path& folder);

  [[nodiscard]] Ledger& results() { return results_; }
  /// Only a tuned sweep has any.
  [[nodiscard]] Ledger& trials() { return trials_; }

  /// Where the run in progress keeps its state.
  [[nodiscard]] std::filesystem::path checkpoint() const;
  /// Where a run's trained weights go.
  [[nodiscard]] std::filesystem::path weights(const Run& run) const;

  /// Draws the figures, in place of any that are there.
  void draw() const;

 private:
  std::filesystem::path folder_;
  bool tuned_;
  bool diagnosed_;
  Ledger results_;
  Ledger trials_;
};

}  // namespace fwdgrad::apps
