// The files that a sweep leaves. docs/apps.md gives their formats.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "fwdgrad/experiments/cells.h"
#include "fwdgrad/report/output_file.h"

namespace fwdgrad::detail {

/// The version of all files in the folder. settings.toml records it.
inline constexpr int kSweepFormatVersion = 1;

class SweepFolder {
 public:
  /// Starts the files in `folder`, with `settings` as the text of settings.toml. Throws, and
  /// changes nothing, if the folder already holds any of them.
  SweepFolder(std::filesystem::path folder, std::string_view settings);

  /// Adds a run's row and its learning curve.
  void record(const Outcome& outcome);

  void draw(std::span<const Cell> cells) const;

 private:
  std::filesystem::path folder_;
  OutputFile results_;
  OutputFile curves_;
};

}  // namespace fwdgrad::detail
