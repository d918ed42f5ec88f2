// The scales of separable natural evolution strategies (Schaul, Glasmachers and Schmidhuber 2011,
// GECCO), with CMA-ES's evolution path for their common size (Hansen 2016, arXiv:1604.00772).
#pragma once

#include <vector>

#include "fwdgrad/noise/scaled.h"

namespace fwdgrad {

struct SNESNoiseOptions {
  /// eta, the step size of the scales' logarithms, or 0 for (3 + ln D) / (5 sqrt D).
  double rate = 0;
  /// How strongly all scales grow while successive steps point the same way, and shrink while they
  /// cancel: from 0 to 1. At 0 this is SNES as it was published. 1 is fastest on an exact loss, but
  /// on a noisy one the scales may then shrink too soon.
  double path_weight = 0.25;
};

/// For ES: the scales start at 1, and each step multiplies them by exp(eta / 2 sum u_s (z_s^2 -
/// 1)), where u is `nes_utilities` of the losses. The estimate is a natural gradient, and so is
/// biased. `optim::SNES` is the whole method.
class SNESNoise final : public ScaledNoise {
 public:
  explicit SNESNoise(const SNESNoiseOptions& options = {});

  [[nodiscard]] NoiseTraits traits() const override { return {.weights_only = true}; }

  [[nodiscard]] std::string name() const override { return "fwdgrad::SNESNoise"; }
  void update(const NoiseFeedback& feedback) override;
  [[nodiscard]] std::vector<at::Tensor> state() const override;
  void set_state(std::vector<at::Tensor> state) override;

 private:
  /// Adds `step`, `[..., D]`, to the path. It is the sum of the unscaled directions with `weights`,
  /// `[..., S]`. Returns what to add to the logarithm of every scale: `[..., 1]`.
  at::Tensor follow_path(const at::Tensor& step, const at::Tensor& weights);

  SNESNoiseOptions options_;
  /// `[..., D]`. It is undefined before the first step.
  at::Tensor path_;
};

}  // namespace fwdgrad
