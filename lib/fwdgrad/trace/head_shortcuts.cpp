#include "fwdgrad/trace/head_shortcuts.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss.h>
#include <torch/csrc/autograd/custom_function.h>

#include "fwdgrad/layers/fast_product.h"
#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct HeadProduct : torch::autograd::Function<HeadProduct> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    context->save_for_backward({weight});
    // The closure may change the output in place, which a custom function's view would not allow.
    return fast_linear(input, weight).variable_data();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {fast_linear(gradients[0], context->get_saved_variables()[0].t()), {}};
  }
};

/// Each row's loss. Its gradient, p - y, takes the memory of the log-probabilities.
struct HeadCrossEntropy : torch::autograd::Function<HeadCrossEntropy> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& labels, int64_t ignored) {
    const auto logs = logits.log_softmax(1);
    context->save_for_backward({logs, labels.unsqueeze(1), labels.eq(ignored).unsqueeze(1)});
    return at::nll_loss(logs, labels, {}, at::Reduction::None, ignored);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->get_saved_variables();
    const auto factors = gradients[0].unsqueeze(1).masked_fill(saved[2], 0);
    const auto labels = saved[1].masked_fill(saved[2], 0);
    return {saved[0].exp_().mul_(factors).scatter_add_(1, labels, factors.neg()), {}, {}};
  }
};

/// From linear(input, weight, bias). Undefined stands for no answer.
at::Tensor head_linear(std::span<const c10::IValue> arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  if (holds_tensor(arguments[2]) || weight.dim() != 2 || !is_ordinary(weight) ||
      weight.grad_fn() != nullptr) {
    return {};
  }
  return HeadProduct::apply(input, weight.detach());
}

at::Tensor head_cross_entropy(std::span<const c10::IValue> arguments) {
  const at::Tensor& logits = arguments[kLogits].toTensor();
  const at::Tensor& labels = arguments[kLabels].toTensor();
  if (logits.dim() != 2 || labels.dim() != 1 || labels.scalar_type() != at::kLong ||
      holds_tensor(arguments[kWeights]) || arguments[kSmoothing].toDouble() != 0) {
    return {};
  }
  const int64_t ignored = arguments[kIgnored].toInt();
  auto losses = HeadCrossEntropy::apply(logits, labels, ignored);
  if (arguments[kReduction].toInt() == at::Reduction::None) {
    return losses;
  }
  const bool averages = arguments[kReduction].toInt() == at::Reduction::Mean;
  return averages ? losses.sum().div(labels.ne(ignored).sum()) : losses.sum();
}

}  // namespace

bool HeadShortcuts::answer(const c10::OperatorHandle& op, const OperatorFacts& facts,
                           torch::jit::Stack* stack, std::optional<size_t> /*spared*/) {
  const bool is_linear = facts.product == OperatorFacts::Product::kLinear;
  if (!at::GradMode::is_enabled() ||
      (!is_linear && facts.kind != OperatorFacts::Kind::kCrossEntropy)) {
    return false;
  }
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const at::Tensor& first = arguments[0].toTensor();
  if (!first.requires_grad() || !is_ordinary(first) ||
      at::autocast::is_autocast_enabled(first.device().type())) {
    return false;
  }
  auto result = is_linear ? head_linear(arguments) : head_cross_entropy(arguments);
  if (!result.defined()) {
    return false;
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(std::move(result));
  return true;
}

}  // namespace fwdgrad::detail
