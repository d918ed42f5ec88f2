// Gradients without a backward pass. Draw S directions e_s, measure the loss's slope d_s along
// each, and return (1/S) sum d_s e_s. Forward gradients and evolution strategies differ only in how
// they measure d_s (Levi, Nabarro and van der Wilk, Eqs. 1-3, 9 and 10).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/guess.h"
#include "fwdgrad/core/noise.h"
#include "fwdgrad/core/objective.h"
#include "fwdgrad/estimator/candidates.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/options.h"

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace fwdgrad {
namespace detail {
struct Model;
struct Parts;
}  // namespace detail

/// Takes the place of `loss.backward()` in a training loop:
///
///     fwdgrad::Estimator estimator(*net, {.population = 100, .seed = 7});
///     optimizer.zero_grad();
///     estimator.backward([&] { return loss_of(net->forward(batch)); });
///     optimizer.step();
///
/// One seed, step and thread count give the same bits for the same loss. Use an estimator from one
/// thread at a time. Separate estimators may be used on separate threads.
class Estimator {
 public:
  /// Estimates for the parameters of `module` that require gradients at the time of each call. Its
  /// buffers advance as in one forward pass. It shares the module's tensors, and may outlive it.
  explicit Estimator(const torch::nn::Module& module, const EstimatorOptions& options = {});

  /// The same for TorchScript. Each estimate drops the module's optimised graphs, which would lose
  /// tangents.
  explicit Estimator(const torch::jit::Module& module, const EstimatorOptions& options = {});

  /// Estimates for those of `parameters` that require gradients, or for all if none does now. A
  /// tensor listed twice counts once. Messages name a tensor by its place in the list.
  explicit Estimator(const std::vector<at::Tensor>& parameters,
                     const EstimatorOptions& options = {});

  /// Internal: for a module in another language.
  Estimator(std::shared_ptr<detail::Model> model, at::TensorList parameters,
            const EstimatorOptions& options);

  /// A copy would share the guess, and teach it twice.
  Estimator(const Estimator&) = delete;
  Estimator& operator=(const Estimator&) = delete;
  Estimator(Estimator&&) = default;
  Estimator& operator=(Estimator&&) = default;
  ~Estimator() = default;

  /// Estimates the gradient with this step's directions, and moves on to the next step. Parameters
  /// and their `.grad` are left alone. If it throws, the step is not used up.
  Estimate estimate(const Objective& objective);

  /// As `estimate`, and adds the result to each parameter's `.grad`, as backprop does. A
  /// step in which every loss fails leaves `.grad` alone, so that an optimiser skips it.
  Estimate backward(const Objective& objective);

  /// The first half of `backward`, for losses computed outside LibTorch: returns the weights at
  /// which this step needs the loss. The probe must be one of ES. It changes nothing.
  [[nodiscard]] Candidates ask() const;

  /// The second half. `losses` has one for each of the `candidates`, in order: `[N, ...]`. Give NaN
  /// for one that failed.
  Estimate tell(const Candidates& candidates, const at::Tensor& losses);
  Estimate tell(const Candidates& candidates, const std::vector<double>& losses);

  /// Returns the directions of the next estimate. To keep to them, this estimator from now on takes
  /// no reduced draw at this step. So ask first: an estimate that was made earlier, or by another
  /// estimator, used them only if its `reduced_draw` is false. The simulated backend ignores them.
  /// Throws if activations are perturbed, as their shapes depend on the batch.
  [[nodiscard]] std::shared_ptr<const Directions> directions() const;

  /// The number of estimates made. Set it to resume a run, or to repeat a step's directions.
  [[nodiscard]] uint64_t step() const { return step_; }
  void set_step(uint64_t step) { step_ = step; }

  /// The probe's sigma, or 0 for `Dual`, which has none to set. If the probe was given none, it is
  /// `kUsualSigma` until the first step has measured one. It may be set between steps.
  /// `ScaledNoise` gives each tensor or weight a sigma of its own.
  [[nodiscard]] double sigma() const {
    return detail::lacks_sigma(options_.probe) ? chosen_sigma_.value
                                               : detail::sigma_of(options_.probe);
  }
  void set_sigma(double sigma);

  [[nodiscard]] const EstimatorOptions& options() const { return options_; }

  /// For `torch::save` and `torch::load`. A file holds the seed, the step, sigma if it has been
  /// set or measured, and what the guess and the noise have learned, but no other option. One for
  /// other shapes, another guess or another noise that learns is refused, and changes nothing.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

  /// Internal: makes the steps that follow those of `optim::LeanES`, with these rates.
  void make_lean(detail::LeanRates rates) {
    rates_ = std::make_shared<detail::LeanRates>(std::move(rates));
  }

 private:
  friend struct detail::Task;

  [[nodiscard]] std::vector<at::Tensor> trainable() const;

  /// Moves on to the next step, and tells a model that listens if ES has long had nothing to
  /// follow.
  void end_step(const Estimate& estimate);

  EstimatorOptions options_;
  detail::ChosenSigma chosen_sigma_;
  /// The number of steps in a row whose losses have all tied.
  int64_t tied_steps_ = 0;
  /// The probe that the estimator was made with, if its sigma has since been set.
  std::optional<Probe> first_probe_;
  std::shared_ptr<const detail::Parts> parts_;
  std::vector<at::Tensor> parameters_;
  std::shared_ptr<detail::Model> model_;
  /// Whether the parameters are plain tensors, whose `requires_grad` says nothing about freezing.
  bool all_trainable_ = false;
  uint64_t step_ = 0;
  /// The steps at which `directions` was called.
  mutable std::set<uint64_t> steps_shown_;
  std::shared_ptr<const detail::LeanRates> rates_;
  /// Identifies this estimator to its candidates. Its own address would change if it were moved.
  std::shared_ptr<const void> mark_ = std::make_shared<char>();
};

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const Estimator& estimator);
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           Estimator& estimator);

}  // namespace fwdgrad
