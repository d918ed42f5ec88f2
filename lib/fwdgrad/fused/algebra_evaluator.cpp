#include "fwdgrad/fused/algebra_evaluator.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linspace.h>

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

Evaluator::Tangents AlgebraEvaluator::tangents(const Chunk& chunk) {
  const auto members = chunk.formed();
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

at::Tensor AlgebraEvaluator::losses(const Chunk& chunk, const std::vector<double>& steps) {
  const auto members = chunk.formed();
  // All steps go through each operator together, in a first dimension. There are at most two.
  const at::Tensor& before = pass_.before[0];
  const auto sizes = at::linspace(steps.front(), steps.back(), std::ssize(steps), before.options())
                         .view({-1, 1, 1, 1});
  auto values = before.addcmul(sizes, change(members, 0, pass_.noise_inputs[0]));
  for (size_t l = 1; l < batch_.layers(); ++l) {
    const auto inputs = activate_over(batch_.activation, values);
    const auto weights = batch_.weight(l).addcmul(sizes, members[2 * l]);
    const auto bias = batch_.bias(l).unsqueeze(1).expand({-1, batch_.examples()});
    values = bias.addcmul(sizes, members[(2 * l) + 1].unsqueeze(2));
    values.view({-1, bias.size(0), bias.size(1)})
        .baddbmm_(weights.flatten(0, 1), inputs.flatten(0, 1));
  }
  return logits_ ? values.mT() : batch_.loss.of(values, -2);
}

}  // namespace fwdgrad::detail
