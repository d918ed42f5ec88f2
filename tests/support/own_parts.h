// Noises and a rule as a user would write them, from public names alone.
#pragma once

#include "support/testing.h"

namespace fwdgrad::testing {

/// Gaussian noise that is 1 + `growth` i times as large on tensor number i, corrected to be
/// unbiased.
class GrowingScales : public Noise {
 public:
  explicit GrowingScales(double growth = 0.5) : growth_(growth) {}

  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    return transformed(draw_standard(context), times_scales(1), times_scales(-2));
  }
  [[nodiscard]] NoiseTraits traits() const override { return {.unbiased = true}; }

  [[nodiscard]] Transform times_scales(double power) const {
    return [growth = growth_, power](std::vector<at::Tensor> tensors) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        tensors[i] = tensors[i] * std::pow(1 + (growth * static_cast<double>(i)), power);
      }
      return tensors;
    };
  }

 private:
  double growth_;
};

/// Gaussian noise whose scale for each value follows the size of the past estimates there.
class AdaptiveScales : public LearningNoise {
 public:
  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    if (!scales_.defined()) {
      return draw_standard(context);
    }
    return transformed(draw_standard(context),
                       [scales = context.layout.split(scales_)](std::vector<at::Tensor> tensors) {
                         for (size_t i = 0; i < tensors.size(); ++i) {
                           tensors[i] = tensors[i] * scales[i];
                         }
                         return tensors;
                       });
  }

  void update(const NoiseFeedback& feedback) override {
    const auto wanted = 1 + feedback.estimate.abs().tanh();
    scales_ = scales_.defined() ? scales_.lerp(wanted, 0.5) : wanted;
  }
  [[nodiscard]] std::vector<at::Tensor> state() const override { return {scales_}; }
  void set_state(std::vector<at::Tensor> state) override { scales_ = state.at(0); }

 private:
  at::Tensor scales_;
};

/// ES on the losses less their mean, over their standard deviation.
class Standardised : public CoefficientRule {
 public:
  explicit Standardised(double gain = 1) : gain_(gain) {}

  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
    const auto& losses = readings.losses();
    const auto centred = losses - losses.mean({-2, -1}, /*keepdim=*/true);
    const auto spread = centred.square().mean({-2, -1}, /*keepdim=*/true).sqrt();
    return readings.slopes_of(centred / spread) * gain_ / losses.size(-1);
  }
  [[nodiscard]] RuleTraits traits() const override { return {.min_losses = 2}; }

 private:
  double gain_;
};

/// A noise that has a function for its `draw`, and any traits.
class NoiseFrom : public Noise {
 public:
  using Draw = std::function<std::shared_ptr<const Directions>(const DrawContext&)>;

  explicit NoiseFrom(Draw function, NoiseTraits claimed = {})
      : draw_(std::move(function)), traits_(claimed) {}

  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    return draw_(context);
  }
  [[nodiscard]] NoiseTraits traits() const override { return traits_; }

 private:
  Draw draw_;
  NoiseTraits traits_;
};

/// The same for a rule.
class RuleFrom : public CoefficientRule {
 public:
  using Function = std::function<at::Tensor(const Readings&)>;

  explicit RuleFrom(Function function, RuleTraits claimed = {})
      : function_(std::move(function)), traits_(claimed) {}

  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
    return function_(readings);
  }
  [[nodiscard]] RuleTraits traits() const override { return traits_; }

 private:
  Function function_;
  RuleTraits traits_;
};

}  // namespace fwdgrad::testing
