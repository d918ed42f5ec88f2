// The rule of natural evolution strategies (Wierstra et al. 2014, arXiv:1106.4487).
#pragma once

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

/// For ES, as the `rule`: each loss is replaced by minus its `nes_utilities`. Unlike
/// `CentredRanks`, it favours the very best, and makes no difference among the worse half. With
/// `Plain`, a step of SGD at the rate sigma^2 goes to a weighted mean of the candidates.
class NESUtilities final : public CoefficientRule {
 public:
  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
    const auto& losses = readings.losses();
    return readings.slopes_of(nes_utilities(losses.flatten(-2)).neg().view_as(losses));
  }
  [[nodiscard]] RuleTraits traits() const override { return {.min_losses = 2}; }
};

}  // namespace fwdgrad
