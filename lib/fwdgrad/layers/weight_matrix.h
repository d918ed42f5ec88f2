// A parameter as the q x p matrix of a layer with q outputs and p inputs.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <cstdint>

namespace fwdgrad::detail {

struct WeightMatrix {
  /// The parameter has `shape`, and its rows are its first dimension.
  static WeightMatrix of(at::IntArrayRef shape, bool rows_are_inputs) {
    const int64_t columns = c10::multiply_integers(shape.slice(1));
    return {.outputs = rows_are_inputs ? columns : shape.front(),
            .inputs = rows_are_inputs ? shape.front() : columns,
            .is_transpose = rows_are_inputs};
  }

  int64_t outputs = 0;
  int64_t inputs = 0;
  /// Whether the matrix is the parameter's transpose.
  bool is_transpose = false;
};

}  // namespace fwdgrad::detail
