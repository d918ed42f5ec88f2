// Finds out whether a closure is exactly a perceptron with cross-entropy or squared error, so that
// the fused backend can answer in its place.
//
// It follows the operators of one plain run. Whatever is computed from a parameter either has a
// form that the rules of perceptron_form.h prove, or is of no known form and cannot be the loss.
// Any operator that could carry such a value out of sight, as `item` does, ends the attempt.
#pragma once

#include <optional>

#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/trace/loss_runner.h"

namespace fwdgrad::detail {

/// Whether `parameters` are the weights and biases of a chain of layers, in float32 or float64.
bool shaped_like_perceptron(at::TensorList parameters);

/// Runs `loss` once through `runner`, and returns the perceptron that it is proved to be, if any.
/// The `parameters` must be `shaped_like_perceptron`.
std::optional<PerceptronBatch> recognise_perceptron(LossRunner& runner, const Closure& loss,
                                                    at::TensorList parameters);

}  // namespace fwdgrad::detail
