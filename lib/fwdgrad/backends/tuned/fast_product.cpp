// Private LibTorch API: the operator through which torch.compile reaches oneDNN.
#include "fwdgrad/backends/tuned/fast_product.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/linear.h>

#include <optional>

namespace fwdgrad::detail {
namespace {

/// A product with fewer multiplications does not repay oneDNN's setting up.
constexpr int64_t kLeastOneDnnWork = int64_t{1} << 21;

}  // namespace

at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight) {
  // Only a LibTorch that was built with oneDNN has it.
  static const auto one_dnn =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  const auto rows = input.contiguous();
  const bool dense_weight = weight.is_contiguous() || weight.t().is_contiguous();
  if (!one_dnn || !rows.is_cpu() || rows.scalar_type() != at::kFloat || rows.dim() < 2 ||
      rows.numel() * weight.size(0) < kLeastOneDnnWork || !dense_weight ||
      !at::globalContext().userEnabledMkldnn()) {
    return at::linear(rows, weight).contiguous();
  }
  // The bias, and an activation with its constants and its algorithm.
  torch::jit::Stack stack{rows,
                          weight,
                          c10::IValue(),
                          "none",
                          c10::List<std::optional<at::Scalar>>(),
                          c10::IValue()};
  const c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset);
  one_dnn->callBoxed(stack);
  return stack.back().toTensor();
}

}  // namespace fwdgrad::detail
