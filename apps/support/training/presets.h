// The library's parts behind each named method.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

#include "apps/support/report/table.h"
#include "apps/support/training/settings.h"
#include "fwdgrad/estimator/options.h"

namespace fwdgrad::apps {

/// Returns `options` with the guess of `method`, if it has one, and its use. `start` is a synthetic
/// guess's first value, or undefined for zero.
EstimatorOptions with_guess(EstimatorOptions options, Method method, double beta,
                            const at::Tensor& start = {});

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
