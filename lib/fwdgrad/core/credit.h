// With activations perturbed, a pass yields a slope d for each loss that the closure returns. The
// credit says which of those slopes weigh the noise u at one place: its gradient is taken as c u.
#pragma once

#include <variant>

namespace fwdgrad {

/// c is the sum of the slopes of the example's tokens. It is unbiased: examples that turn out to
/// interact, as through BatchNorm in training, share one slope.
struct ExampleCredit {};

/// For losses of shape `[examples, tokens]`: c is the sum of the slopes of this token and the later
/// ones, each times `discount` to the power of its distance. At a discount of 1 it is unbiased, and
/// a step throws if it finds that a token affects an earlier loss or another example.
struct CausalCredit {
  double discount = 1;
};

/// c is the token's own slope, or the example's if there is a loss for each example. It has the
/// least variance, but is biased: it drops what a token or an example does for the others.
struct OwnCredit {};

using Credit = std::variant<ExampleCredit, CausalCredit, OwnCredit>;

namespace detail {

/// The weight of the next token's slope. Own credit is the causal one at a discount of 0.
inline double discount_of(const Credit& credit) {
  if (const auto* causal = std::get_if<CausalCredit>(&credit)) {
    return causal->discount;
  }
  return std::holds_alternative<OwnCredit>(credit) ? 0 : 1;
}

}  // namespace detail
}  // namespace fwdgrad
