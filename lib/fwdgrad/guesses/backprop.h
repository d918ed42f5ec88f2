// THE ONE PLACE WHERE THE LIBRARY'S ESTIMATORS BACKPROPAGATE. It serves the oracle guess, the
// simulated backend and the diagnostics, which all say so.
#pragma once

#include <vector>

#include "fwdgrad/core/guess.h"

namespace fwdgrad::detail {

struct TrueGradient {
  at::Tensor loss;
  /// In the shape of the position.
  at::Tensor gradient;
};

/// `caller` opens the error if the loss has no gradient.
TrueGradient backpropagate(const GuessContext& context, const char* caller);

/// Returns the gradient of a scalar `loss` in each of `tensors`, which must require gradients. It
/// is zero for one that the loss does not depend on.
std::vector<at::Tensor> backpropagate(const at::Tensor& loss, at::TensorList tensors);

/// As the last, but the gradient is undefined for a tensor that the loss does not depend on.
std::vector<at::Tensor> gradients_where_reached(const at::Tensor& loss, at::TensorList tensors);

}  // namespace fwdgrad::detail
