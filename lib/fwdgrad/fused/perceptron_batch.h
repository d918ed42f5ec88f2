// A perceptron and a batch, laid open for the fused backend.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/core/activation.h"
#include "fwdgrad/fused/output_loss.h"

namespace fwdgrad::detail {

struct PerceptronBatch {
  /// Weight and bias of the first layer, then of the second, and so on.
  std::vector<at::Tensor> parameters;
  Activation activation = Activation::kRelu;
  /// `[examples, n]`.
  at::Tensor inputs;
  /// Perturbed activations and `check` take only the plain mean cross-entropy.
  OutputLoss loss;

  [[nodiscard]] size_t layers() const { return parameters.size() / 2; }
  [[nodiscard]] int64_t examples() const { return inputs.size(0); }
  [[nodiscard]] const at::Tensor& weight(size_t layer) const { return parameters[2 * layer]; }
  [[nodiscard]] const at::Tensor& bias(size_t layer) const { return parameters[(2 * layer) + 1]; }

  /// The bytes of all layers' outputs, for one example.
  [[nodiscard]] int64_t activation_bytes() const;

  /// Throws unless the layers fit each other and the batch. The kernels check nothing themselves.
  void check() const;
};

/// The unperturbed forward pass, which all members share. Every matrix has a column for each
/// example, followed by any padding.
struct CleanPass {
  /// What each layer's weight noise multiplies: its inputs, or their factor in a reduced draw.
  std::vector<at::Tensor> noise_inputs;
  /// Each layer before its activation, and each hidden layer after it.
  std::vector<at::Tensor> before;
  std::vector<at::Tensor> after;
  /// The activation's derivative at each hidden layer, if it was asked for.
  std::vector<at::Tensor> derivatives;
  /// For tangents in the kernels: the softmax, or for squared error the outputs themselves.
  at::Tensor predictions;
  /// For tangents in tensor algebra, as in `OutputLoss::Scored`.
  at::Tensor errors;
  at::Tensor loss;
};

CleanPass clean_pass(const PerceptronBatch& batch, bool with_derivatives);

/// Only the first layer's `noise_inputs` and `before`, which is all that perturbed losses need.
CleanPass first_layer_pass(const PerceptronBatch& batch);

/// Returns the activation of `values`, which it may overwrite.
inline at::Tensor activate_over(Activation activation, const at::Tensor& values) {
  return activation == Activation::kRelu ? values.relu_() : activate(activation, values);
}

}  // namespace fwdgrad::detail
