// The one step behind every method. With the directions as the rows of E, the slopes d = E g that
// were measured along them, and a guess m of the gradient g,
//
//     estimate = m + E^T rule(d - E m).
//
// Without a guess, m is zero. With one the rule is linear, so E^T rule(d) is computed on its own,
// which is also what some guesses learn from.
#pragma once

#include "fwdgrad/estimator/variables.h"

namespace fwdgrad::detail {

/// Makes the task's estimate, and lets its guess and its noise learn. Call it under
/// `OwnArithmetic`.
Estimate take_step(const Task& task, Variables& variables);

/// The same, in the variables that the task's options and objective call for. It first calls
/// `choose_sigma`.
Estimate take_step(Task& task);

/// If the task has yet to settle on a sigma, measures one and gives it to the task's probe.
void choose_sigma(Task& task, Variables& variables);

}  // namespace fwdgrad::detail
