// The variance that theory gives an estimate. docs/methods.md has the formulas.
#pragma once

#include <optional>

#include "fwdgrad/estimator/variables.h"

namespace fwdgrad::detail {

/// `r` is the true gradient in the variables, less any guess.
std::optional<double> predicted_variance(const Task& task, const Variables& variables,
                                         const at::Tensor& r);

}  // namespace fwdgrad::detail
