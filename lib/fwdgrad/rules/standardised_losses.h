// FZOO's rule (arXiv:2506.09034), which is also the usual one for ES on rewards.
#pragma once

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

/// For ES, as the `rule`: each difference of losses is divided by the standard
/// deviation of all the perturbed losses, and by S. Those that are not finite count in neither.
/// With `OneSided` that is FZOO, and with `Plain` the losses are first centred. It is biased, and
/// its length depends neither on sigma nor on the scale of the loss.
class StandardisedLosses final : public CoefficientRule {
 public:
  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override;
  [[nodiscard]] RuleTraits traits() const override { return {.min_losses = 2}; }
};

}  // namespace fwdgrad
