// Groups a sweep's outcomes by everything but their repeat.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "apps/mnist_compare/experiments/outcome.h"
#include "apps/support/report/table.h"

namespace fwdgrad::apps {

/// The repeats of one method, population, width and rate.
struct Cell {
  /// The first repeat's settings.
  Run run{};
  /// Numbers the methods and populations from 1. Backprop is 0.
  size_t series = 0;
  std::vector<const Outcome*> outcomes{};

  [[nodiscard]] std::string label() const { return run.series_label(outcomes.front()->backend); }
  [[nodiscard]] int64_t diverged() const;
  /// The mean over the repeats that did not diverge, or NaN if there are none.
  [[nodiscard]] double mean(double Outcome::* field) const;
  /// Their sample standard deviation, or NaN if there are not two.
  [[nodiscard]] double spread(double Outcome::* field) const;
};

/// In order of series, then rate, then width. The cells point into `outcomes`.
std::vector<Cell> cells_of(std::span<const Outcome> outcomes);

/// Shares out the series among the sections of a figure, so that in each they all have a colour of
/// their own. Backprop is in every section, and the others are numbered from 1 again.
std::vector<std::vector<Cell>> in_sections(std::span<const Cell> cells);

/// A row for each cell.
Table summary_table(std::span<const Cell> cells);

/// As `summary_table`, with the accuracy's spread and the costs.
Table tuned_table(std::span<const Cell> cells);

/// For each cell but backprop's, the means of its diagnoses.
Table diagnosis_table(std::span<const Cell> cells);

}  // namespace fwdgrad::apps
