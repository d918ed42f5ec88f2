// Activation perturbation on a perceptron. Each example is an independent problem, whose variables
// are a few coordinates for each layer. A hidden layer's coordinates c enter as
//
//     kActivations   z + c
//     kRange         h + c Q, where the rows of Q are an orthonormal basis for those of the next W
//     kTranspose     z + M (c W)
//
// with z the layer's output, h its activation and M the activation's derivative. The last layer's
// are always added to its output.
#pragma once

#include <optional>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/core/perturb.h"
#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// Members are `[members, examples, coordinates]` for each layer, and losses `[examples]`.
class ActivationEvaluator final : public Evaluator {
 public:
  ActivationEvaluator(const PerceptronBatch& batch, Perturb perturb);

  at::Tensor centre() override { return losses_; }
  Tangents tangents(const Chunk& chunk) override;
  at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) override;

  /// Returns nothing unless the SIMD kernels cover the request.
  [[nodiscard]] std::optional<Measurement> measure_in_kernels(const Request& request,
                                                              Members members) const;

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const at::Tensor& logits() const { return before_.back(); }
  /// Each layer's input.
  [[nodiscard]] const std::vector<at::Tensor>& inputs() const { return inputs_; }

  /// For each layer, the coordinates of its clean output, and the factor known to be in their
  /// gradient.
  [[nodiscard]] std::vector<at::Tensor> position() const;
  [[nodiscard]] std::vector<at::Tensor> gates() const;

  /// From a gradient in one layer's coordinates, `[..., examples, coordinates]`, to that in its
  /// output.
  [[nodiscard]] at::Tensor delta(size_t layer, const at::Tensor& coordinates) const;
  /// For each example, the sum of the squares of that linear map.
  [[nodiscard]] at::Tensor delta_gain(size_t layer) const;

  /// From the gradient in every layer's coordinates, that of the mean loss in the parameters.
  [[nodiscard]] std::vector<at::Tensor> gradients(at::TensorList coordinates) const;

 private:
  [[nodiscard]] bool hidden(size_t layer) const { return layer + 1 < batch_.layers(); }
  [[nodiscard]] bool before_activation(size_t layer) const {
    return perturb_ != Perturb::kRange || !hidden(layer);
  }
  /// What coordinates add to a layer's output, if they enter there.
  [[nodiscard]] at::Tensor shift(size_t layer, const at::Tensor& coordinates) const;
  /// The diagonal of `delta`'s map for a hidden layer, or an undefined tensor for ones.
  [[nodiscard]] at::Tensor mask(size_t layer) const;
  [[nodiscard]] at::Tensor labelled(const at::Tensor& values) const;

  const PerceptronBatch& batch_;
  Perturb perturb_;
  Layout layout_;
  /// All `[examples, units]`.
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> before_;
  std::vector<at::Tensor> derivatives_;
  /// For each layer Q or W, or an undefined tensor where the coordinates are the units themselves.
  std::vector<at::Tensor> bases_;
  /// For kRange, what a hidden layer's coordinates add to the next layer's output: Q W^T.
  std::vector<at::Tensor> onward_;
  at::Tensor losses_;
};

}  // namespace fwdgrad::detail
