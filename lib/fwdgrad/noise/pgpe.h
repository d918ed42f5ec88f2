// The scales of parameter-exploring policy gradients (Sehnke et al. 2010, Neural Networks 23).
#pragma once

#include "fwdgrad/noise/scaled.h"

namespace fwdgrad {

struct PGPENoiseOptions {
  /// The step size of the scales.
  double rate = 0.1;
  /// The largest share of itself by which a scale may change in one step: above 0 and below 1.
  double max_change = 0.2;
};

/// For ES: the scales start at 1, and each step multiplies them by 1 + rate mean(f_s (z_s^2 - 1)),
/// where f is minus the centred rank of a loss, averaged over a pair. With `Antithetic` and
/// `CentredRanks` that is PGPE. The estimate is a natural gradient, and so is biased.
class PGPENoise final : public ScaledNoise {
 public:
  explicit PGPENoise(const PGPENoiseOptions& options = {});

  [[nodiscard]] NoiseTraits traits() const override { return {.weights_only = true}; }
  [[nodiscard]] std::string name() const override { return "fwdgrad::PGPENoise"; }
  void update(const NoiseFeedback& feedback) override;

 private:
  PGPENoiseOptions options_;
};

}  // namespace fwdgrad
