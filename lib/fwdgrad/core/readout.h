// A loss laid open at the network's outputs.
#pragma once

#include <ATen/core/Tensor.h>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Below, `values` are outputs flattened to `[examples, C]`.
struct Readout {
  Closure outputs;
  /// Labels if it `classifies`, else the wanted outputs.
  at::Tensor targets;
  /// Whether the loss is the cross-entropy, and not half the squared error.
  bool classifies = true;

  /// Runs the network, and checks that its outputs fit the targets.
  [[nodiscard]] at::Tensor run() const;

  /// Each example's loss: `[examples]`.
  [[nodiscard]] at::Tensor losses(const at::Tensor& values) const;
  /// The targets in the shape and dtype of `values`. Labels are one-hot.
  [[nodiscard]] at::Tensor wanted(const at::Tensor& values) const;
  /// The prediction less the target, which is the loss's slope in each output.
  [[nodiscard]] at::Tensor error(const at::Tensor& values) const;

  /// Given a measurement of the outputs, returns one of the mean loss, with the Gauss-Newton matrix
  /// in the span of the directions. A member that failed has a row and a column of zeros there.
  [[nodiscard]] Measurement through_loss(const Measurement& of_outputs) const;
};

}  // namespace fwdgrad::detail
