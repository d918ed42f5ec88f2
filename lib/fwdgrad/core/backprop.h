// THE ONE PLACE WHERE THE LIBRARY'S ESTIMATORS BACKPROPAGATE. It serves the oracle guess, the
// simulated backend and the diagnostics, which all say so.
#pragma once

#include "fwdgrad/core/guess.h"

namespace fwdgrad::detail {

struct TrueGradient {
  at::Tensor loss;
  /// In the shape of the position.
  at::Tensor gradient;
};

/// `caller` opens the error if the loss has no gradient.
TrueGradient backpropagate(const GuessContext& context, const char* caller);

}  // namespace fwdgrad::detail
