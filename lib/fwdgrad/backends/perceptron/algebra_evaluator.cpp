#include "fwdgrad/backends/perceptron/algebra_evaluator.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

namespace fwdgrad::detail {
namespace {

/// What each member's noise for one layer makes of an `input` that they all share, as one product:
/// `[members, units, examples]`.
at::Tensor change(at::TensorList members, size_t layer, const at::Tensor& input) {
  const auto& weight = members[2 * layer];
  const auto& bias = members[(2 * layer) + 1];
  const auto product = weight.flatten(0, 1).mm(input).view({weight.size(0), weight.size(1), -1});
  return bias.numel() == 0 ? product : product.add_(bias.unsqueeze(2));
}

}  // namespace

Evaluator::Tangents AlgebraEvaluator::tangents(at::TensorList members) {
  auto tangent = change(members, 0, pass_.noise_inputs[0]);
  for (size_t l = 1; l < batch_.layers(); ++l) {
    tangent.mul_(pass_.derivatives[l - 1]);
    tangent = change(members, l, pass_.noise_inputs[l])
                  .baddbmm_(batch_.weight(l).expand({tangent.size(0), -1, -1}), tangent);
  }
  if (logits_) {
    return {.loss = centre(), .slopes = tangent.mT()};
  }
  const double share = batch_.loss.scale / static_cast<double>(batch_.examples());
  return {.loss = pass_.loss,
          .slopes = tangent.new_empty({tangent.size(0)})
                        .addmv_(tangent.flatten(1), pass_.errors.flatten(), /*beta=*/0, share)};
}

at::Tensor AlgebraEvaluator::losses(at::TensorList members, const std::vector<double>& steps) {
  const auto first_change = change(members, 0, pass_.noise_inputs[0]);
  std::vector<at::Tensor> rows;
  for (const double step : steps) {
    auto values = pass_.before[0].add(first_change, step);
    for (size_t l = 1; l < batch_.layers(); ++l) {
      const auto weight = batch_.weight(l).add(members[2 * l], step);
      const auto bias = batch_.bias(l).add(members[(2 * l) + 1], step);
      values = bias.unsqueeze(2).baddbmm(weight, activate(batch_.activation, values));
    }
    rows.push_back(logits_ ? values.mT() : batch_.loss.of(values, -2));
  }
  return at::stack(rows);
}

}  // namespace fwdgrad::detail
