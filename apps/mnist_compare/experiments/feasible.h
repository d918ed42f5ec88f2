// Finds what would stop a sweep before it has begun.
#pragma once

#include "apps/mnist_compare/experiments/training.h"

namespace fwdgrad::apps {

/// Throws if any run of `grid` is impossible, or is sure to need more memory than there is. It
/// takes a step of each method at the least and the greatest width, which also keeps LibTorch's
/// start-up costs out of the first run's time and memory.
void check_feasible(const Experiment& experiment, const Grid& grid);

/// Throws an error that names the run, its `fault`, and the flags that would make it smaller.
[[noreturn]] void refuse_for_memory(const Protocol& protocol, const Run& run,
                                    std::string_view fault = "does not fit");

}  // namespace fwdgrad::apps
