// ES in the memory of inference (Malladi et al. 2023, arXiv:2305.17333), in an exact form. The
// weights are never perturbed in place, which would round them: W + sigma e is built for one tensor
// at a time as the loss reads it. The update regenerates the noise in small blocks.
#pragma once

#include "fwdgrad/optim/estimating.h"

namespace fwdgrad::optim {

/// The rate and any weight decay apply. Momentum would need a copy of the weights, and is refused.
using LeanESOptions = torch::optim::SGDOptions;

/// Takes the step of an `Estimator` and SGD with the same options, with no `.grad` and no stored
/// noise. It evaluates one member at a time, and so never takes the reduced draw:
///
///     optim::LeanES es(*net, 1e-4, {.population = 4, .probe = Antithetic{.sigma = 1e-3}});
///     es.step([&] { return loss_of(net->forward(batch)); });
///
/// On weights, the default probe is `Antithetic`. With Gaussian or Rademacher noise, a step holds
/// one more copy of the weights that one operator takes, such as a matrix or all of an LSTM. With a
/// `rank`, a layer runs on its plain weight and the noise is added to its output, so that not even
/// that copy is made. Any other noise, a guess and `batched` false each take a few copies of all
/// the weights. The `Estimate` that a step returns has no gradients.
///
/// On activations, the default probe is `Dual`:
///
///     optim::LeanES es(*net, 1e-4, {.probe = OneSided{}, .perturb = Perturb::kActivations,
///                                   .credit = OwnCredit{}, .normalise = true});
///     es.descend(Objective::cross_entropy([&] { return net->forward(tokens); }, labels));
///
/// A plain pass then keeps the layers' inputs if they fit in a quarter of the `memory_budget`.
/// Otherwise one more pass meets them again, and moves each weight after its last use. With a
/// `HeadBackpropGuess` and `GuessAlone` it draws no noise, and is NOT FORWARD-ONLY.
class LeanES : public EstimatingSGD {
 public:
  LeanES(const torch::nn::Module& module, const LeanESOptions& options,
         const EstimatorOptions& estimator = {});
  LeanES(const torch::jit::Module& module, const LeanESOptions& options,
         const EstimatorOptions& estimator = {});
  LeanES(std::vector<at::Tensor> parameters, const LeanESOptions& options,
         const EstimatorOptions& estimator = {});
  LeanES(const std::vector<torch::optim::OptimizerParamGroup>& groups,
         const LeanESOptions& defaults, const EstimatorOptions& estimator = {});

  /// The two halves of a step, as in `Estimator`. `tell` moves the weights.
  [[nodiscard]] Candidates ask();
  Estimate tell(const Candidates& candidates, const at::Tensor& losses);
  Estimate tell(const Candidates& candidates, const std::vector<double>& losses);

  /// As in `Estimator`.
  [[nodiscard]] double sigma() const { return estimator().sigma(); }
  void set_sigma(double sigma) { estimator().set_sigma(sigma); }

 protected:
  Estimate move_along(Estimator& estimator, const Objective& objective) override;

 private:
  /// Returns the estimator, with the groups' present rates.
  Estimator& with_rates();
};

}  // namespace fwdgrad::optim
