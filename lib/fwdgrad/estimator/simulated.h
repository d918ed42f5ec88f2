// Plain Gaussian FG from its exact law, given the gradient g BY BACKPROPAGATION. The slopes are
// d_s = |g| z_s with z standard normal, and the part of each direction across g is independent of
// them. With u = g / |g|, a chi-squared q of S degrees of freedom and a standard normal xi,
//
//     (1/S) sum d_s e_s   has the same law as   (q g + sqrt(q) |g| (xi - (u.xi) u)) / S.
#pragma once

#include "fwdgrad/estimator/variables.h"

namespace fwdgrad::detail {

Estimate simulated_estimate(const Task& task, Variables& variables);

}  // namespace fwdgrad::detail
