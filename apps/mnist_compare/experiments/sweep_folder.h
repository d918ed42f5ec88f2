// The files that a sweep leaves, and from which it resumes. docs/formats.md gives their formats.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "apps/mnist_compare/experiments/ledger.h"
#include "apps/support/report/output_file.h"

namespace fwdgrad::apps {

/// The version of all files in the folder. settings.toml records it.
inline constexpr int kSweepFormatVersion = 1;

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
