// A multi-layer perceptron whose loss the fused backend can see into.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/core/activation.h"
#include "fwdgrad/core/objective.h"

namespace fwdgrad {

struct MlpOptions {
  /// Inputs, each hidden layer's width, then outputs: `{784, 100, 10}` has one hidden layer.
  std::vector<int64_t> sizes{};
  /// Follows every layer but the last.
  Activation activation = Activation::kRelu;
  /// Decides the initial weights, which are N(0, 1 / inputs). Biases start at zero.
  uint64_t seed = 0;
};

/// Starts as float32 on the CPU; `to` moves it like any module. Its parameters are named as in an
/// `nn::Sequential` of its linear layers: `0.weight`, `0.bias`, `1.weight` and so on.
class MlpImpl : public torch::nn::Cloneable<MlpImpl> {
 public:
  explicit MlpImpl(MlpOptions options);

  /// Returns the logits: `[..., inputs]` to `[..., outputs]`.
  [[nodiscard]] at::Tensor forward(const at::Tensor& inputs) const;

  /// Returns the mean cross-entropy of a batch, as an objective for `Estimator`.
  ///
  /// `inputs` is `[examples, inputs]`, with the model's dtype and device. `labels` is `[examples]`,
  /// int64, each from 0 to outputs - 1. The objective shares these tensors and the parameters, so
  /// it follows their values, and may outlive the model.
  [[nodiscard]] Objective cross_entropy(const at::Tensor& inputs, const at::Tensor& labels) const;

  [[nodiscard]] const MlpOptions& options() const { return options_; }

  /// Gives the parameters their initial values.
  void reset() override;

 private:
  [[nodiscard]] std::vector<at::Tensor> weights_and_biases() const;

  MlpOptions options_;
  std::vector<torch::nn::Linear> layers_;
};

/// `fwdgrad::Mlp mlp({.sizes = {784, 100, 10}});`
class Mlp : public torch::nn::ModuleHolder<MlpImpl> {
 public:
  explicit Mlp(MlpOptions options) : ModuleHolder(std::make_shared<MlpImpl>(std::move(options))) {}
  Mlp(std::shared_ptr<MlpImpl> module) : ModuleHolder(std::move(module)) {}
  Mlp(std::nullptr_t) : ModuleHolder(nullptr) {}
};

}  // namespace fwdgrad
