// The slopes that a guess m predicts: those of the linear function x -> m.x, which are e.m.
#pragma once

#include <memory>

#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

/// Returns a measurer of E m + `shifts`, for the request's directions E and a `guess` m of shape
/// `[..., D]`. `shifts` is `[S, ...]`, and a member whose shift is not finite fails.
std::unique_ptr<Measurer> predicted_slopes(Request request, const at::Tensor& guess,
                                           const at::Tensor& shifts);

/// Returns shifts that fail the members whose `measured` slope failed, and are zero for the others.
/// A rule then treats both sets of slopes alike.
inline at::Tensor failures_of(const at::Tensor& measured) { return measured.mul(0); }

}  // namespace fwdgrad::detail
