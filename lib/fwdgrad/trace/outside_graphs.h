// Backprop follows a tensor's history back to the parameters, wherever the tensor was computed. A
// perturbation reaches only what the closure computes.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "fwdgrad/trace/weight_memory.h"

namespace fwdgrad::detail {

/// Returns the place of a parameter from which this thread computed `tensor`, with a backward
/// graph, before it made the node of a graph with the number `first_node`.
std::optional<size_t> computed_earlier_from(const at::Tensor& tensor, const WeightMemory& weights,
                                            uint64_t first_node);

/// Returns whether a backward pass on this thread is now adding to a parameter's `.grad`.
bool accumulates_into(const WeightMemory& weights);

}  // namespace fwdgrad::detail
