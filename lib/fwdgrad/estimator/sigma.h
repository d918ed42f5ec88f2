// Chooses sigma for an ES probe that was given none.
//
// Along the same directions, a smooth loss has the same slopes over a range of sigma. Rounding
// spoils the low end of that plateau, and curvature the high end. A step function has no plateau,
// and learns best from a sigma of a tenth to a half of the size of what is perturbed.
#pragma once

#include "fwdgrad/estimator/variables.h"

namespace fwdgrad::detail {

/// Tries sigmas along eight directions that depend only on the seed. A smooth loss costs two or
/// three trials, and any other up to fourteen.
ChosenSigma measure_sigma(const Task& task, Variables& variables);

/// Ask and tell have no loss to try sigmas on. So this returns a larger sigma for the next step if
/// most of the `estimate`'s losses tied, and otherwise settles on the one that the step used.
ChosenSigma sigma_after_tell(const Task& task, const Estimate& estimate);

/// Returns the root mean square of all values of `tensors`, or 1 if that is zero or not finite.
double typical_size(at::TensorList tensors);

}  // namespace fwdgrad::detail
