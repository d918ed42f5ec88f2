// What reproducing a figure gives.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "apps/support/report/claims.h"
#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// The version of the files that paper_figures writes. docs/formats.md describes them.
inline constexpr int kPaperFormatVersion = 1;

/// A row of a figure's CSV. Its words are our own, so none needs quoting.
struct Datum {
  /// Counted from 1, row by row.
  size_t panel = 0;
  std::string method{};
  int64_t dimension = 0;
  std::optional<int64_t> steps{};
  std::optional<double> learning_rate{};
  std::optional<double> beta{};
  std::optional<int64_t> repeat{};
  const char* quantity = "";
  double value = 0;
};

struct FigureResult {
  Figure figure{};
  std::vector<Datum> data{};
  Claims claims{};

  /// Writes `name`.csv and the plot's files.
  void save(const std::filesystem::path& folder, const std::string& name) const;
};

}  // namespace fwdgrad::apps
