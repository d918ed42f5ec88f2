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
  /// For labels of tokens, `[examples, tokens]`: each loss's factor, which is zero if the token is
  /// ignored, and has a mean of 1. Each token then stands for an example in all else here.
  at::Tensor token_weights{};

  /// Runs the network, and checks that its outputs fit the targets.
  [[nodiscard]] at::Tensor run() const;

  /// Each example's loss: `[examples]`.
  [[nodiscard]] at::Tensor losses(const at::Tensor& values) const;
  /// Runs the network, and returns its losses: `[examples]` or `[examples, tokens]`.
  [[nodiscard]] at::Tensor run_to_losses() const { return by_token(losses(run())); }
  /// Gives `losses` the shape of the labels.
  [[nodiscard]] at::Tensor by_token(const at::Tensor& losses) const {
    return token_weights.defined() ? losses.view(token_weights.sizes()) : losses;
  }
  /// Multiplies the rows of `values`, which end in `[examples, C]`, by any `token_weights`.
  [[nodiscard]] at::Tensor weighted(const at::Tensor& values) const;
  /// The targets in the shape and dtype of `values`. Labels are one-hot.
  [[nodiscard]] at::Tensor wanted(const at::Tensor& values) const;
  /// The prediction less the target, which is the loss's slope in each output.
  [[nodiscard]] at::Tensor error(const at::Tensor& values) const;

  /// Given a measurement of the outputs, returns one of the mean loss, with the Gauss-Newton matrix
  /// in the span of the directions. A member that failed has a row and a column of zeros there.
  [[nodiscard]] Measurement through_loss(const Measurement& of_outputs) const;
};

}  // namespace fwdgrad::detail
