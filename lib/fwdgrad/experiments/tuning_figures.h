// The pictures that only a sweep with tuned rates has.
#pragma once

#include <span>

#include "fwdgrad/experiments/cells.h"
#include "fwdgrad/report/figure.h"

namespace fwdgrad::detail {

/// Test accuracy against steps, seconds and forward passes, a row for each width.
Figure accuracy_figure(std::span<const Cell> cells);

/// Validation accuracy against the learning rate, a panel for each width.
Figure search_figure(std::span<const Cell> trials);

}  // namespace fwdgrad::detail
