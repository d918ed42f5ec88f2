// What `LeanES`, `BFG` and `SNES` do, apart from LibTorch's optimiser classes. Python's optimisers
// call these too.
#pragma once

#include "fwdgrad/estimator/estimator.h"

namespace fwdgrad::optim {
struct SNESOptions;
}  // namespace fwdgrad::optim

namespace fwdgrad::detail {

/// These return the options that the optimiser's estimator takes, or throw if they do not suit it.
EstimatorOptions lean_es_options(EstimatorOptions options);
EstimatorOptions bfg_options(EstimatorOptions options);
EstimatorOptions snes_options(const optim::SNESOptions& options,
                              const std::vector<at::Tensor>& parameters);

/// Returns each candidate's loss. If this `is_first` step of `SNES`, it throws if all are equal.
std::vector<double> snes_losses(const Candidates& candidates, const Objective& objective,
                                bool is_first);

/// These get and set each weight's sigma, for an estimator whose options came from `snes_options`.
std::vector<at::Tensor> snes_sigma(const Estimator& estimator);
void set_snes_sigma(Estimator& estimator, const std::vector<at::Tensor>& sigma);

}  // namespace fwdgrad::detail
