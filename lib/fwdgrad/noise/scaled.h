// Gaussian noise with a sigma of its own for each tensor or each weight.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fwdgrad/core/noise.h"

namespace fwdgrad {

/// As the `noise`, it makes each direction s z, where z is Gaussian and s holds a scale for each
/// weight. So ES perturbs a weight by the probe's sigma times its scale:
///
///     const auto noise = std::make_shared<ScaledNoise>(std::vector{1.0, 0.01});
///     Estimator estimator({weight, bias}, {.probe = Antithetic{.sigma = 0.1}, .noise = noise});
///
/// The estimate is divided by the squared scales, so its mean is still the gradient. The scales may
/// be set between steps, and the estimator saves them.
class ScaledNoise : public LearningNoise {
 public:
  /// Every scale is 1.
  ScaledNoise() : ScaledNoise(std::vector{1.0}) {}
  explicit ScaledNoise(const std::vector<double>& scales) { set_scales(scales); }
  explicit ScaledNoise(const std::vector<at::Tensor>& scales) { set_scales(scales); }

  /// Takes a number, or a tensor that broadcasts to its shape, for each trainable parameter in
  /// order. A single one serves them all. They are copied, and must be finite and positive.
  void set_scales(const std::vector<at::Tensor>& scales);
  void set_scales(const std::vector<double>& scales);

  /// Returns copies of the scales.
  [[nodiscard]] std::vector<at::Tensor> scales() const;
  /// Returns them broadcast to the tensors of `layout`, or throws if they do not fit. Do not change
  /// the result in place.
  [[nodiscard]] std::vector<at::Tensor> scales_for(const Layout& layout) const;

  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override;
  [[nodiscard]] NoiseTraits traits() const override {
    return {.unbiased = true, .weights_only = true};
  }

  /// It changes no value, but moves the scales to the parameters' device.
  void update(const NoiseFeedback& feedback) override;
  [[nodiscard]] std::vector<at::Tensor> state() const override { return scales_; }
  void set_state(std::vector<at::Tensor> state) override { scales_ = std::move(state); }

 protected:
  // These serve a noise that adapts its scales. If its traits do not say that it is unbiased, the
  // estimate is not divided by the squared scales, and so is a natural gradient.

  /// For each weight, sums over the members of one step: `[..., D]`.
  struct Moments {
    /// The sum of a_s z_s.
    at::Tensor first;
    /// The sum of b_s (z_s^2 - 1).
    at::Tensor second;
  };

  /// `directions` must come from `draw`. `a` and `b` are `[..., S]`.
  static Moments moments_of(const Directions& directions, const at::Tensor& a, const at::Tensor& b);

  /// Multiplies the scales by `factors`, `[..., D]`, as far as their squares stay finite and
  /// positive.
  void multiply_scales(const Layout& layout, const at::Tensor& factors);

 private:
  std::vector<at::Tensor> scales_;
};

}  // namespace fwdgrad
