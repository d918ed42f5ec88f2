// Finds what would stop a sweep before it has begun.
#pragma once

#include "apps/mnist_compare/experiments/training.h"

namespace fwdgrad::apps {

/// Throws if any run of `grid` is impossible. It takes one step of each method, which also
/// keeps LibTorch's start-up costs out of the first run's time and memory.
void check_feasible(const Experiment& experiment, const Grid& grid);

}  // namespace fwdgrad::apps
