// Takes a sweep through the runs that its folder does not hold yet.
#pragma once

#include <optional>

#include "apps/mnist_compare/arguments.h"
#include "apps/mnist_compare/experiments/sweep_folder.h"
#include "apps/mnist_compare/experiments/training.h"
#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::apps {

/// Given a `validation` experiment, first finds each method's best rate on that. If the program is
/// interrupted, saves the run in progress, says how to resume, and ends by the same signal. With
/// several `ranks`, only rank 0 calls it, and it throws `Stopped` instead.
void run_sweep(const CompareArguments& arguments, const Experiment& experiment,
               const std::optional<Experiment>& validation, SweepFolder& folder,
               Communicator& ranks);

}  // namespace fwdgrad::apps
