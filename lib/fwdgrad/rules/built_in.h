// The rules that the named methods use.
#pragma once

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

/// c = d / S.
struct MeanOfSlopes {
  static at::Tensor coefficients(const Readings& readings);
  static RuleTraits traits() { return {.unbiased = true, .linear = true, .averages = true}; }
};

/// For ES: each loss is replaced by its centred rank (Salimans et al. 2017, arXiv:1703.03864). No
/// increasing transform of the loss changes the estimate, so outliers do no harm. It is biased, and
/// its length does not shrink with the gradient, so the learning rate must.
struct CentredRanks {
  static at::Tensor coefficients(const Readings& readings);
  static RuleTraits traits() { return {.min_losses = 2}; }
};

/// The gradient's projection on the span of the directions (Flügel et al. 2024, arXiv:2410.17764),
/// times D / S, which makes it unbiased with a variance of (D / S - 1) |g|^2. It costs S^2 D more.
struct Projection {
  static at::Tensor coefficients(const Readings& readings);
  static RuleTraits traits() {
    return {.unbiased = true, .linear = true, .projects = true, .needs_exact_slopes = true};
  }
};

/// SOFO (Yu et al. 2024, NeurIPS 37): a Gauss-Newton step within the span of the directions,
/// c = (K + damping k I)^-1 d, where K is the curvature there and k its largest eigenvalue. It is
/// no estimate of the gradient. The objective must show its outputs, and S copies of them are held.
struct GaussNewton {
  double damping = 1e-3;

  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const;
  /// Throws if the damping is out of range.
  [[nodiscard]] RuleTraits traits() const;
};

}  // namespace fwdgrad
