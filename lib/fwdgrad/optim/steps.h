// What `LeanES` and `BFG` do, apart from LibTorch's optimiser classes. Python's optimisers call
// these too.
#pragma once

#include <functional>

#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad::detail {

/// These return the options that the optimiser's estimator takes, or throw if they do not suit it.
EstimatorOptions lean_es_options(EstimatorOptions options);
EstimatorOptions bfg_options(EstimatorOptions options);

struct LeanRate {
  double rate = 0;
  double weight_decay = 0;
};

/// Takes one step of `LeanES`, with an estimator whose options came from `lean_es_options`.
Estimate lean_es_step(Estimator& estimator, const Objective& objective,
                      const std::function<LeanRate(const at::Tensor& parameter)>& rate_of);

}  // namespace fwdgrad::detail
