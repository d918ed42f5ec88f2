// Separable natural evolution strategies (Schaul, Glasmachers and Schmidhuber 2011, GECCO), for a
// black box whose variables have very different scales.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "fwdgrad/noise/snes.h"
#include "fwdgrad/optim/estimating.h"

namespace fwdgrad {
namespace detail {

/// The candidate with the lowest finite loss so far.
struct BestCandidate {
  std::vector<at::Tensor> weights{};
  double loss = std::numeric_limits<double>::infinity();

  /// Takes the best of `candidates` if it is better. There must be one of `losses` for each.
  void consider(const Candidates& candidates, const at::Tensor& losses);

  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);
};

}  // namespace detail

namespace optim {

struct SNESOptions {
  /// Every weight's first sigma. About a third of the distance to the optimum suits.
  double sigma = 1;
  /// The candidates in each step, or 0 for 4 + floor(3 ln D). More help with a noisy loss, or one
  /// with many minima.
  int64_t population = 0;
  uint64_t seed = 0;
  /// As in `SNESNoiseOptions`.
  double path_weight = SNESNoiseOptions{}.path_weight;
  /// As in `EstimatorOptions`.
  bool accept_noisy_loss = false;
};

/// SGD at a rate of 1, on an `Estimator` with `Plain`, `SNESNoise` and `NESUtilities`:
///
///     optim::SNES snes({x}, {.sigma = 1});
///     const auto candidates = snes.ask();
///     snes.tell(candidates, losses_of(candidates));
///
/// The parameters hold the mean of the search, and each weight learns its own sigma. Only the order
/// of the losses matters. `step` calls its closure once for each candidate, as
/// `Candidates::evaluate` does, and returns the mean of the finite losses. A step replaces any
/// `.grad`. A saved file includes the sigmas and the best candidate.
class SNES : public EstimatingSGD {
 public:
  explicit SNES(const torch::nn::Module& module, const SNESOptions& options = {});
  explicit SNES(const torch::jit::Module& module, const SNESOptions& options = {});
  explicit SNES(const std::vector<at::Tensor>& parameters, const SNESOptions& options = {});

  /// Returns the weights at which this step needs the loss. It changes nothing.
  [[nodiscard]] Candidates ask() const { return estimator().ask(); }

  /// Takes the step, given a loss for each candidate. Give NaN for one that failed: it ranks last.
  Estimate tell(const Candidates& candidates, const at::Tensor& losses);
  Estimate tell(const Candidates& candidates, const std::vector<double>& losses);

  /// The candidate with the lowest loss so far, as a tensor for each trainable parameter. It is
  /// empty, and its loss is infinite, until a loss has been finite.
  [[nodiscard]] const std::vector<at::Tensor>& best() const { return best_.weights; }
  [[nodiscard]] double best_loss() const { return best_.loss; }

  /// Each weight's sigma, as a tensor for each trainable parameter.
  [[nodiscard]] std::vector<at::Tensor> sigma() const;
  /// Takes what `ScaledNoise::set_scales` does.
  void set_sigma(const std::vector<at::Tensor>& sigma);

  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Estimate move_along(Estimator& estimator, const Objective& objective) override;

 private:
  detail::BestCandidate best_;
};

}  // namespace optim
}  // namespace fwdgrad
