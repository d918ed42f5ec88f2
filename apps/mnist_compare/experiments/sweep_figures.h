// The pictures of a sweep.
#pragma once

#include <span>

#include "apps/mnist_compare/experiments/cells.h"
#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// The paper's Figure 2: final loss above test accuracy, against width, a column for each rate.
/// If the rates were `tuned`, they share one column.
Figure width_figure(std::span<const Cell> cells, bool tuned = false);

/// Batch loss against steps, a row for each width and a column for each rate.
Figure curves_figure(std::span<const Cell> cells, bool tuned = false);

}  // namespace fwdgrad::apps
