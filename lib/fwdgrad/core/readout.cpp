#include "fwdgrad/core/readout.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include "fwdgrad/core/layout.h"

namespace fwdgrad {
namespace detail {

at::Tensor Readout::run() const {
  const auto values = outputs();
  if (token_weights.defined()) {
    TORCH_CHECK_VALUE(values.dim() == 3 && values.sizes().slice(0, 2) == token_weights.sizes(),
                      "fwdgrad::Objective: outputs of shape ", values.sizes(),
                      " do not fit labels of shape ", token_weights.sizes(), ".");
    return values.flatten(0, 1);
  }
  const bool fits = classifies ? values.dim() == 2 && values.size(0) == targets.size(0)
                               : values.sizes() == targets.sizes();
  TORCH_CHECK_VALUE(fits, "fwdgrad::Objective: outputs of shape ", values.sizes(), " do not fit ",
                    classifies ? "labels" : "targets", " of shape ", targets.sizes(), ".");
  return flatten_past(values, 1);
}

at::Tensor Readout::losses(const at::Tensor& values) const {
  // Unlike LibTorch's own cross-entropy, these operators all have batching rules.
  return classifies
             ? -weighted(values.log_softmax(1).gather(1, targets.to(values.device()).unsqueeze(1)))
                    .squeeze(1)
             : error(values).square().sum(1) / 2;
}

at::Tensor Readout::weighted(const at::Tensor& values) const {
  if (!token_weights.defined()) {
    return values;
  }
  const auto factors = token_weights.view({-1, 1}).to(values.device(), values.scalar_type());
  return values.masked_fill(factors.eq(0), 0) * factors;
}

at::Tensor Readout::wanted(const at::Tensor& values) const {
  // The runner brings outputs to the parameters' device, wherever the closure has left them.
  const auto placed = targets.to(values.device());
  return classifies ? at::zeros_like(values).scatter_(1, placed.unsqueeze(1), 1)
                    : flatten_past(placed, 1).to(values.scalar_type());
}

at::Tensor Readout::error(const at::Tensor& values) const {
  return weighted((classifies ? values.softmax(1) : values) - wanted(values));
}

Measurement Readout::through_loss(const Measurement& of_outputs) const {
  const auto dtype = c10::promoteTypes(of_outputs.slopes.scalar_type(), at::kFloat);
  const auto values = of_outputs.loss.to(dtype);
  const auto tangents = of_outputs.slopes.to(dtype);
  const auto slopes = tangents.flatten(1).mv(error(values).flatten()) / values.size(0);

  const auto kept = usable(tangents) * per_problem(slopes.isfinite(), tangents);
  auto curved = kept;  // The tangents times the loss's Hessian in the outputs.
  if (classifies) {
    const auto probabilities = values.softmax(1);
    curved = weighted(probabilities * (kept - (probabilities * kept).sum(-1, /*keepdim=*/true)));
  }
  return {.loss = losses(values).mean(),
          .slopes = slopes,
          .curvature =
              usable(kept.flatten(1).mm(curved.flatten(1).t())).to(at::kDouble) / values.size(0),
          .loop_reason = of_outputs.loop_reason,
          .dense_reasons = of_outputs.dense_reasons};
}

}  // namespace detail

Objective Objective::mean_loss_of(detail::Readout parts) {
  TORCH_CHECK_VALUE(parts.outputs && parts.targets.dim() > 0 && parts.targets.numel() > 0,
                    "fwdgrad::Objective: it needs a closure, and targets for one example or more.");
  const auto readout = std::make_shared<const detail::Readout>(std::move(parts));
  return {[readout] { return readout->losses(readout->run()).mean(); }, nullptr, readout};
}

Objective Objective::cross_entropy(std::function<at::Tensor()> logits, const at::Tensor& labels) {
  TORCH_CHECK_VALUE(labels.scalar_type() == at::kLong && (labels.dim() == 1 || labels.dim() == 2),
                    "fwdgrad::Objective::cross_entropy: labels must be int64 of shape [examples] "
                    "or [examples, tokens], but are ",
                    labels.scalar_type(), " of shape ", labels.sizes(), ".");
  if (labels.dim() == 1) {
    return mean_loss_of({.outputs = std::move(logits), .targets = labels});
  }
  const auto counted = labels.ne(kIgnoredLabel).contiguous();
  const auto weights = counted.to(at::kDouble);
  return mean_loss_of({.outputs = std::move(logits),
                       .targets = labels.mul(counted).flatten(),
                       .token_weights = weights.div(weights.mean()).nan_to_num_(0)});
}

Objective Objective::squared_error(std::function<at::Tensor()> outputs, const at::Tensor& targets) {
  return mean_loss_of({.outputs = std::move(outputs), .targets = targets, .classifies = false});
}

}  // namespace fwdgrad
