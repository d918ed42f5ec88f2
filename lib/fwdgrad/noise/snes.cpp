#include "fwdgrad/noise/snes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

SNESNoise::SNESNoise(const SNESNoiseOptions& options) : options_(options) {
  TORCH_CHECK_VALUE(std::isfinite(options.rate) && options.rate >= 0,
                    "fwdgrad::SNESNoise: rate must be finite and positive, or 0 for the default, "
                    "but is ",
                    options.rate, ".");
  TORCH_CHECK_VALUE(options.path_weight >= 0 && options.path_weight <= 1,
                    "fwdgrad::SNESNoise: path_weight must be from 0 to 1, but is ",
                    options.path_weight, ".");
}

void SNESNoise::update(const NoiseFeedback& feedback) {
  const Directions& directions = feedback.readings.directions();
  const auto& losses = feedback.readings.losses();
  const auto utilities = nes_utilities(losses.flatten(-2)).view_as(losses);
  // The two members of an antithetic pair have opposite z, and the same z^2.
  const auto ahead = utilities.select(-2, 0);
  const auto weights = losses.size(-2) == 2 ? ahead - utilities.select(-2, 1) : ahead;
  const Moments moments = moments_of(directions, weights, utilities.sum(-2));

  const auto dimension = static_cast<double>(directions.dimension());
  const double rate =
      options_.rate > 0 ? options_.rate : (3 + std::log(dimension)) / (5 * std::sqrt(dimension));
  const auto growth = moments.second.mul_(rate / 2);
  if (options_.path_weight > 0) {
    growth.add_(follow_path(moments.first, weights.to(growth)));
  }
  multiply_scales(directions.layout(), growth.exp_());
}

at::Tensor SNESNoise::follow_path(const at::Tensor& step, const at::Tensor& weights) {
  TORCH_CHECK_VALUE(
      !path_.defined() || path_.sizes() == step.sizes(),
      "fwdgrad::SNESNoise: the trainable parameters have changed since its first step. Other "
      "ones need a new noise or optimiser.");
  const auto path = path_.defined() ? path_.to(step) : at::zeros_like(step);
  // This is CMA-ES's rate, in which about 0.3 of the members count as selected.
  const double selected = 0.3 * static_cast<double>(weights.size(-1));
  const double rate = (selected + 2) / (static_cast<double>(step.size(-1)) + selected + 5);

  // If the ranks are due to chance, the step over this length is standard normal, and so is the
  // path. If all losses tie, the length is zero and nothing is learned.
  const auto length = weights.norm(2, -1, /*keepdim=*/true);
  const auto moved = length > 0;
  path_ = path.mul(1 - rate).add_(step / length, std::sqrt(rate * (2 - rate))).where(moved, path);
  const auto excess = path_.square().mean(-1, /*keepdim=*/true).sub_(1).clamp_max_(2);
  return excess.mul_(options_.path_weight * rate / 2).mul_(moved);
}

std::vector<at::Tensor> SNESNoise::state() const {
  auto tensors = ScaledNoise::state();
  tensors.push_back(path_);
  return tensors;
}

void SNESNoise::set_state(std::vector<at::Tensor> state) {
  path_ = state.at(state.size() - 1);
  state.pop_back();
  ScaledNoise::set_state(std::move(state));
}

}  // namespace fwdgrad
