// The rule of augmented random search (Mania, Guy and Recht 2018, arXiv:1803.07055).
#pragma once

#include <cstdint>

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

/// For `Antithetic`, as the `rule`: keeps the b pairs whose better loss is lowest. Each
/// one's difference of losses is divided by b, and by the standard deviation of their 2b losses.
/// A pair with a loss that is not finite is never kept. It is biased, and its length depends
/// neither on sigma nor on the scale of the loss.
class BestPairs final : public CoefficientRule {
 public:
  /// `kept` is b: from 1 to the population.
  explicit BestPairs(int64_t kept);

  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override;
  [[nodiscard]] RuleTraits traits() const override { return {.min_losses = 2 * kept_}; }

 private:
  int64_t kept_;
};

}  // namespace fwdgrad
