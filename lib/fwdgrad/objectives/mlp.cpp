#include "fwdgrad/objectives/mlp.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad {
namespace {

at::Tensor logits(at::TensorList parameters, Activation activation, const at::Tensor& inputs) {
  auto values = at::linear(inputs, parameters[0], parameters[1]);
  for (size_t i = 2; i < parameters.size(); i += 2) {
    values = at::linear(detail::activate(activation, values), parameters[i], parameters[i + 1]);
  }
  return values;
}

}  // namespace

Objective detail::perceptron_objective(PerceptronBatch perceptron) {
  const auto batch = std::make_shared<const PerceptronBatch>(std::move(perceptron));
  batch->check();
  const auto outputs = [batch] {
    return logits(batch->parameters, batch->activation, batch->inputs);
  };
  return {
      [outputs, batch] { return at::cross_entropy_loss(outputs(), batch->loss.labels); }, batch,
      std::make_shared<const Readout>(Readout{.outputs = outputs, .targets = batch->loss.labels})};
}

MlpImpl::MlpImpl(MlpOptions options) : options_(std::move(options)) {
  const auto& sizes = options_.sizes;
  TORCH_CHECK_VALUE(sizes.size() >= 2 && std::ranges::min(sizes) > 0,
                    "fwdgrad::Mlp: sizes must be two or more positive numbers, from inputs to "
                    "outputs, but are ",
                    at::IntArrayRef(sizes), ".");
  MlpImpl::reset();
}

void MlpImpl::reset() {
  // Cloneable::clone calls this on a copy that has lost its children but still shares `layers_`.
  if (children().empty()) {
    layers_.clear();
    for (size_t l = 0; l + 1 < options_.sizes.size(); ++l) {
      const torch::nn::Linear layer(options_.sizes[l], options_.sizes[l + 1]);
      layers_.emplace_back(register_module(std::to_string(l), layer));
    }
  }
  const at::NoGradGuard no_grad;
  const auto key = detail::Key{options_.seed}.fold(detail::Purpose::kWeights);
  for (size_t l = 0; l < layers_.size(); ++l) {
    const int64_t inputs = options_.sizes[l];
    const auto noise =
        detail::noise_tensor({.key = key.fold(l).value}, options_.sizes[l + 1], inputs, at::kCPU);
    layers_[l]->weight.copy_(noise / std::sqrt(static_cast<double>(inputs)));
    layers_[l]->bias.zero_();
  }
}

at::Tensor MlpImpl::forward(const at::Tensor& inputs) const {
  return logits(weights_and_biases(), options_.activation, inputs);
}

Objective MlpImpl::cross_entropy(const at::Tensor& inputs, const at::Tensor& labels) const {
  return detail::perceptron_objective({.parameters = weights_and_biases(),
                                       .activation = options_.activation,
                                       .inputs = inputs,
                                       .loss = {.labels = labels}});
}

std::vector<at::Tensor> MlpImpl::weights_and_biases() const {
  std::vector<at::Tensor> tensors;
  for (const auto& layer : layers_) {
    tensors.insert(tensors.end(), {layer->weight, layer->bias});
  }
  return tensors;
}

}  // namespace fwdgrad
