// What the ranks that share a population must have in common, as far as that is cheap to check.
#pragma once

#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

/// Call it before the loss first runs.
Ranks ranks_of(const Task& task);

/// These two compare what a noise and a rule have made, which shows any difference in their
/// settings or state without knowing what those are.
void agree_on_directions(const Task& task, const Directions& directions);
void agree_on_coefficients(const Task& task, const at::Tensor& coefficients);

/// Throws unless the ranks' closures are all no perceptron, or all one with the same batch.
void agree_on_perceptron(const Task& task, const PerceptronBatch* recognised);

}  // namespace fwdgrad::detail
