#include "fwdgrad/fused/output_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/nll_loss.h>

namespace fwdgrad::detail {

at::Tensor OutputLoss::of(const at::Tensor& values, int64_t dim) const {
  if (targets.defined()) {
    return (values - targets.movedim(-1, dim)).square_().sum(dim).mean(-1).mul_(scale);
  }
  const auto places = labels.unsqueeze(dim).expand_as(values.narrow(dim, 0, 1));
  const auto terms = values.log_softmax(dim).gather(dim, places).squeeze(dim);
  return (weights.defined() ? terms * weights : terms).mean(-1).mul_(-scale);
}

OutputLoss::Scored OutputLoss::score(const at::Tensor& values) const {
  if (targets.defined()) {
    return {.loss = of(values, -2), .errors = (values - targets.t()).mul_(2)};
  }
  const auto log_probabilities = values.log_softmax(0);
  const auto errors = log_probabilities.exp().scatter_(0, labels.unsqueeze(0), -1, "add");
  if (weights.defined() || scale != 1) {
    return {.loss = of(values, -2), .errors = weights.defined() ? errors * weights : errors};
  }
  return {.loss = at::nll_loss(log_probabilities.t(), labels), .errors = errors};
}

OutputLoss OutputLoss::runs(int64_t length, int64_t first, int64_t count) const {
  const auto part = [&](const at::Tensor& all) {
    return all.defined() ? all.unflatten(0, {-1, length}).narrow(0, first, count) : all;
  };
  return {
      .labels = part(labels), .targets = part(targets), .weights = part(weights), .scale = scale};
}

}  // namespace fwdgrad::detail
