// The library's estimator and optimiser for a run's settings.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

#include "apps/support/report/table.h"
#include "apps/support/training/settings.h"
#include "fwdgrad/estimator/method_options.h"

namespace fwdgrad::apps {

/// The step size of a run's guess, or 0 if it has none.
double guess_beta_for(const Protocol& protocol, const Run& run, ModelSize size);

/// Returns the options of a run that is not backprop.
EstimatorOptions estimator_options(const Protocol& protocol, const Run& run, ModelSize size,
                                   uint64_t seed);

/// A row for each method, which says whether it is unbiased and whether it uses a true gradient.
Table method_table();

/// `beta` is momentum's.
std::unique_ptr<torch::optim::Optimizer> make_optimizer(OptimizerKind kind,
                                                        std::vector<at::Tensor> parameters,
                                                        double learning_rate, double beta);

}  // namespace fwdgrad::apps
