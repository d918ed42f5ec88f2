#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {
namespace {

void add_clean_layer(const PerceptronBatch& batch, const at::Tensor& inputs, CleanPass& pass) {
  const size_t layer = pass.before.size();
  pass.noise_inputs.push_back(inputs);
  pass.before.push_back(batch.bias(layer).unsqueeze(1).addmm(batch.weight(layer), inputs));
}

}  // namespace

int64_t PerceptronBatch::activation_bytes() const {
  int64_t bytes = 0;
  for (size_t l = 0; l < layers(); ++l) {
    bytes += static_cast<int64_t>(bias(l).nbytes());
  }
  return bytes;
}

void PerceptronBatch::check() const {
  constexpr const char* kWhere = "fwdgrad::Mlp::cross_entropy: ";
  const auto& first = weight(0);
  const auto& labels = loss.labels;
  for (size_t l = 0; l < layers(); ++l) {
    const bool fits = weight(l).dim() == 2 && bias(l).sizes() == weight(l).sizes().slice(0, 1) &&
                      (l == 0 || weight(l).size(1) == weight(l - 1).size(0));
    TORCH_CHECK_VALUE(fits, kWhere, "layer ", l, " has a weight of shape ", weight(l).sizes(),
                      " and a bias of shape ", bias(l).sizes(),
                      ", which do not fit each other or the layer before.");
  }
  for (const auto& parameter : parameters) {
    TORCH_CHECK_VALUE(parameter.dtype() == first.dtype() && parameter.device() == first.device(),
                      kWhere, "the model is partly ", first.dtype(), " on ", first.device(),
                      ", and partly ", parameter.dtype(), " on ", parameter.device(), ".");
  }
  TORCH_CHECK_VALUE(inputs.dim() == 2 && examples() > 0 && inputs.size(1) == first.size(1), kWhere,
                    "inputs must have shape [examples, ", first.size(1),
                    "] with at least one example, but have ", inputs.sizes(), ".");
  TORCH_CHECK_VALUE(
      labels.scalar_type() == at::kLong && labels.sizes() == inputs.sizes().slice(0, 1), kWhere,
      "labels must be int64 of shape [", examples(), "], but are ", labels.scalar_type(),
      " of shape ", labels.sizes(), ".");
  TORCH_CHECK_VALUE(inputs.dtype() == first.dtype() && inputs.device() == first.device() &&
                        labels.device() == first.device(),
                    kWhere, "the model is ", first.dtype(), " on ", first.device(),
                    ", but the inputs are ", inputs.dtype(), " on ", inputs.device(),
                    " and the labels are on ", labels.device(), ".");
  // On a GPU this would make the host wait. LibTorch's kernels check the labels there.
  if (labels.is_cpu()) {
    const int64_t classes = parameters.back().size(0);
    const auto values = labels.accessor<int64_t, 1>();
    for (int64_t i = 0; i < examples(); ++i) {
      TORCH_CHECK_VALUE(values[i] >= 0 && values[i] < classes, kWhere, "labels must be from 0 to ",
                        classes - 1, ", but example ", i, " has ", values[i], ".");
    }
  }
}

CleanPass first_layer_pass(const PerceptronBatch& batch) {
  CleanPass pass;
  add_clean_layer(batch, batch.inputs.t(), pass);
  return pass;
}

CleanPass clean_pass(const PerceptronBatch& batch, bool with_derivatives) {
  CleanPass pass = first_layer_pass(batch);
  for (size_t l = 0; l + 1 < batch.layers(); ++l) {
    pass.after.push_back(activate(batch.activation, pass.before[l]));
    if (with_derivatives) {
      pass.derivatives.push_back(derivative(batch.activation, pass.before[l], pass.after[l]));
    }
    add_clean_layer(batch, pass.after[l], pass);
  }
  auto [loss, errors] = batch.loss.score(pass.before.back());
  pass.loss = std::move(loss);
  pass.errors = std::move(errors);
  return pass;
}

}  // namespace fwdgrad::detail
