#include "fwdgrad/run/lone_pass.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cat.h>

#include <algorithm>

namespace fwdgrad::detail {
namespace {

/// So many logits stay in a CPU's cache.
constexpr int64_t kLogitsAtOnce = int64_t{1} << 19;

/// Answers cross_entropy_loss(logits, labels, weight, reduction, ...) if it gives a loss a row.
bool cross_entropy_in_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor& logits = arguments[0].toTensor();
  const at::Tensor& labels = arguments[1].toTensor();
  if (!logits.is_cpu() || logits.dim() != 2 || logits.numel() <= kLogitsAtOnce ||
      labels.sizes() != logits.sizes().slice(0, 1) || arguments[3].toInt() != at::Reduction::None) {
    return false;
  }
  const int64_t rows = std::max<int64_t>(kLogitsAtOnce / logits.size(1), 1);
  std::vector<at::Tensor> losses;
  for (int64_t first = 0; first < logits.size(0); first += rows) {
    torch::jit::Stack part(arguments.begin(), arguments.end());
    part[0] = logits.slice(0, first, first + rows);
    part[1] = labels.slice(0, first, first + rows);
    op.callBoxed(part);
    losses.push_back(part[0].toTensor());
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(at::cat(losses));
  return true;
}

}  // namespace

bool LonePass::answer(const c10::OperatorHandle& op, const OperatorFacts& facts,
                      torch::jit::Stack* stack, std::optional<size_t> spared) {
  return (pass_ && pass_->answer(op, facts, stack, spared)) ||
         (facts.name == "aten::cross_entropy_loss" && cross_entropy_in_parts(op, stack));
}

}  // namespace fwdgrad::detail
