// Biased forward gradients (Levi, Nabarro and van der Wilk, Eqs. 57-58): measure one slope, along a
// guess m, and step by the gradient's projection on it, x' = x - lr (m.g / m.m) m.
#pragma once

#include "fwdgrad/optim/estimating.h"

namespace fwdgrad::optim {

using BFGOptions = torch::optim::SGDOptions;

/// LibTorch's SGD on an `Estimator` of its own, so each step needs the loss:
///
///     optim::BFG bfg(*net, 0.1, {.guess = guess});
///     bfg.step([&] { return loss_of(net->forward(batch)); });
///
/// The `estimator` options must hold a guess, and it is forward-only if that is. They may choose a
/// probe, and `BestStepAlongGuess` for the curvature-aware step. The use is otherwise `AlongGuess`.
/// A step replaces any `.grad`. A saved file includes the guess.
class BFG : public EstimatingSGD {
 public:
  BFG(const torch::nn::Module& module, const BFGOptions& options,
      const EstimatorOptions& estimator);
  BFG(const torch::jit::Module& module, const BFGOptions& options,
      const EstimatorOptions& estimator);
  BFG(std::vector<at::Tensor> parameters, const BFGOptions& options,
      const EstimatorOptions& estimator);
  BFG(const std::vector<torch::optim::OptimizerParamGroup>& groups, const BFGOptions& defaults,
      const EstimatorOptions& estimator);

 protected:
  Estimate move_along(Estimator& estimator, const Objective& objective) override;
};

}  // namespace fwdgrad::optim
