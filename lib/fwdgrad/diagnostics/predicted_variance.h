// The variance that theory gives an estimate. docs/methods.md has the formulas.
#pragma once

#include <optional>

#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

/// `r` is the true gradient in the instrument's variables, less any guess.
std::optional<double> predicted_variance(const Instrument& instrument, const at::Tensor& r);

}  // namespace fwdgrad::detail
