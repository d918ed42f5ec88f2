// The reduced draw with a guess m.
//
// The slopes that m predicts depend on noise that the reduced draw leaves out, and ignoring that
// would bias the estimate by the unseen part of the guess, m - embed(project(m)). But they depend
// on only one more coordinate, along that part's unit vector u. So a member is
//
//     e_s = embed(z_s) + w_s u + r_s,
//
// with one more normal w_s, and both its measured slope d_s and its predicted slope
// g_s = z_s.project(m) + w_s (u.m) are independent of the rest, r_s. A sum of members with
// coefficients c is then the reduction's lift, with c.w in place of its Gaussian part along u.
//
// The sums with d and with g share the r_s. To give them the right joint law, write
// g = kappa d + g', with g' orthogonal to d. The rest's sum with g' is independent of that with d.
#pragma once

#include "fwdgrad/estimator/apply_rule.h"

namespace fwdgrad::detail {

/// Two estimates from the same directions, both `[..., D]`, as in `GuessFeedback`.
struct PlainAndResidual {
  at::Tensor plain;
  at::Tensor residual;
};

/// `sum` is the rule's result for `request`, and must have taken the reduced draw. The two
/// estimates have the joint law that they have with a dense draw.
PlainAndResidual reduced_with_guess(const Task& task, const Request& request,
                                    const WeightedSum& sum, const at::Tensor& guess);

}  // namespace fwdgrad::detail
