// The torch backend: measures slopes of any closure with LibTorch's own operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/core/sweep.h"

namespace fwdgrad::detail {

struct ClosureProblem {
  const Closure& loss;
  at::TensorList parameters;
  at::TensorList buffers;
  /// Whether to try a chunk of members in one pass before falling back to a loop.
  bool batched;
};

struct ClosureMeasurement {
  Measurement measurement;
  /// Why members were evaluated one at a time. Empty if they were not.
  std::string loop_reason;
};

ClosureMeasurement measure_closure(const ClosureProblem& problem, const Directions& directions,
                                   const Stencil& stencil, int64_t chunk_size);

}  // namespace fwdgrad::detail
