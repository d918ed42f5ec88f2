// The pictures that only a sweep with tuned rates has.
#pragma once

#include <span>

#include "apps/mnist_compare/experiments/cells.h"
#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// Test accuracy against steps, seconds and forward passes, a row for each width.
Figure accuracy_figure(std::span<const Cell> cells);

/// Validation accuracy against the learning rate, a panel for each width.
Figure search_figure(std::span<const Cell> trials);

}  // namespace fwdgrad::apps
