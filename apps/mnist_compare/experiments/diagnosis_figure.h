// The picture of a sweep whose estimates were compared with backprop.
#pragma once

#include <span>

#include "apps/mnist_compare/experiments/cells.h"
#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// Variance, bias and cosine against steps, a row for each width and rate. If the rates were
/// `tuned`, they share a row.
Figure diagnosis_figure(std::span<const Cell> cells, bool tuned);

}  // namespace fwdgrad::apps
