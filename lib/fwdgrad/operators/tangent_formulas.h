// Forward-mode rules that agree with backprop where LibTorch's own do not, or are missing.
//
// Each returns its operator's results, with their tangents, and changes no argument. The values
// are the same for all members, so a formula does as much as it can before it meets a tangent.
#pragma once

#include "fwdgrad/operators/invocation.h"

namespace fwdgrad::detail::formulas {

/// For an elementwise operator whose derivative can be infinite. An element whose tangent is zero
/// adds nothing to the result's tangent, where LibTorch would add 0 * inf, which is NaN.
torch::jit::Stack keep_zero_tangents(const Invocation& call);

/// For an operator that takes its matrix to be Hermitian. Backprop returns a Hermitian gradient,
/// whose slope along a direction is the slope along that direction's Hermitian part.
torch::jit::Stack hermitian_tangent(const Invocation& call);

torch::jit::Stack atan2(const Invocation& call);
torch::jit::Stack binary_cross_entropy(const Invocation& call);
torch::jit::Stack cholesky(const Invocation& call);
torch::jit::Stack cholesky_inverse(const Invocation& call);
torch::jit::Stack grouped_mm(const Invocation& call);
torch::jit::Stack kl_div(const Invocation& call);
torch::jit::Stack logcumsumexp(const Invocation& call);
torch::jit::Stack prelu(const Invocation& call);
torch::jit::Stack scatter_product(const Invocation& call);
torch::jit::Stack triangular_solve(const Invocation& call);
torch::jit::Stack weight_norm(const Invocation& call);

/// For the overloads of `norm` that reduce every dimension, and for `norm_except_dim` when it does.
torch::jit::Stack whole_norm(const Invocation& call);

}  // namespace fwdgrad::detail::formulas
