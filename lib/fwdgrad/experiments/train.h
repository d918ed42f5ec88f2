// One run of the paper's Figure 2, from initial weights to test accuracy.
#pragma once

#include <cstdint>
#include <functional>

#include "fwdgrad/datasets/dataset.h"
#include "fwdgrad/experiments/outcome.h"
#include "fwdgrad/experiments/settings.h"

namespace fwdgrad::detail {

/// Throws if any run of `grid` is impossible on `data`.
void check_feasible(const Protocol& protocol, const Grid& grid, const Dataset& data);

/// Trains on the device that holds `data`. Calls `on_step`, if given, after each step.
Outcome train(const Protocol& protocol, const Run& run, const Dataset& data,
              const std::function<void()>& on_step = {});

}  // namespace fwdgrad::detail
