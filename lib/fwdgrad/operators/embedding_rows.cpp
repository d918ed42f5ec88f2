#include "fwdgrad/operators/embedding_rows.h"

#include <ATen/ops/embedding.h>
#include <ATen/ops/ones_like.h>

namespace fwdgrad::detail {

void call_embedding(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                    const at::Tensor& unperturbed) {
  // The weight, the indices, padding_idx, scale_grad_by_freq and sparse.
  const auto arguments = std::span(*stack).last(5);
  const at::Tensor weight = arguments[0].toTensor();
  const at::Tensor indices = arguments[1].toTensor();
  const int64_t padding = arguments[2].toInt();
  const bool by_frequency = arguments[3].toBool();
  arguments[3] = false;  // Otherwise an oracle's backward pass would divide a second time.
  op.callBoxed(stack);
  if (padding < 0 && !by_frequency) {
    return;
  }

  at::Tensor rows = stack->back().toTensor();
  const auto fixed = unperturbed.defined() ? at::embedding(unperturbed, indices) : rows.detach();
  if (by_frequency) {
    const auto all = indices.flatten();
    const auto uses = all.new_zeros({weight.size(0)}).index_add(0, all, at::ones_like(all));
    rows =
        fixed.lerp(rows, at::embedding(uses.unsqueeze(1), indices).to(rows.dtype()).reciprocal());
  }
  stack->back() = fixed.where(indices.eq(padding).contiguous().unsqueeze(-1), rows);
}

}  // namespace fwdgrad::detail
