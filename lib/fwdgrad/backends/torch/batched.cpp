// Private LibTorch API: functorch, which is what Python's torch.func.vmap and jvp run on.
#include "fwdgrad/backends/torch/batched.h"

#include <ATen/functorch/BatchedFallback.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/stack.h>

#include <utility>

#include "fwdgrad/backends/torch/dual_level.h"
#include "fwdgrad/backends/torch/unwrapped.h"
#include "fwdgrad/core/heap.h"
#include "fwdgrad/core/rounding.h"

namespace fwdgrad::detail {
namespace {

namespace ft = at::functorch;

/// vmap over the members, around jvp. ES needs the jvp layer too: recurrent layers have no
/// batching rule, and that layer breaks them into operators that have one.
class Transforms {
 public:
  explicit Transforms(int64_t members)
      : vmap_level_(ft::initAndPushDynamicLayer(ft::TransformType::Vmap, c10::SymInt(members),
                                                ft::RandomnessType::Same)) {
    ft::initAndPushDynamicLayer(ft::TransformType::Jvp, {}, {}, {}, /*prev_fwd_grad_mode=*/true);
    keep_freed_memory();
    // cross_entropy, among others, is batched by an inner loop that warns on every call.
    ft::setVmapFallbackWarningEnabled(false);
    // Python's requires_grad_, which gradient checkpointing calls, asks for this. C++'s does not.
    ft::setInplaceRequiresGradAllowed(true);
  }

  ~Transforms() {
    ft::setInplaceRequiresGradAllowed(allowed_);
    ft::setVmapFallbackWarningEnabled(warned_);
    ft::popDynamicLayerAndDeleteMetadata();
    ft::popDynamicLayerAndDeleteMetadata();
  }

  Transforms(const Transforms&) = delete;
  Transforms& operator=(const Transforms&) = delete;

  /// Hides the leading dimension of `stacked` from the closure.
  [[nodiscard]] at::Tensor batch(const at::Tensor& stacked) const {
    return ft::addBatchDim(stacked, 0, vmap_level_);
  }

 private:
  int64_t vmap_level_;
  bool allowed_ = ft::getInplaceRequiresGradAllowed();
  bool warned_ = ft::isVmapFallbackWarningEnabled();
};

}  // namespace

Evaluator::Tangents BatchedEvaluator::tangents(at::TensorList members) {
  std::vector<at::Tensor> primals;
  for (const auto& parameter : parameters_) {
    primals.push_back(fills_its_memory(parameter) ? parameter : parameter.clone());
  }
  const auto [loss, slopes] = [&] {
    const Transforms transforms(members.front().size(0));
    const DualLevel level;
    std::vector<at::Tensor> duals;
    for (size_t i = 0; i < members.size(); ++i) {
      duals.push_back(at::_make_dual(primals[i], transforms.batch(members[i]), level.id()));
    }
    const auto [value, tangent] = level.unpack(loss_(duals));
    return std::pair(Unwrapped(value), Unwrapped(tangent));
  }();
  TORCH_CHECK(!loss.members && slopes.members, "the loss's tangent is the same for all members");
  return {.loss = loss.value, .slopes = slopes.value.movedim(slopes.members.value_or(0), 0)};
}

at::Tensor BatchedEvaluator::losses(at::TensorList members, const std::vector<double>& steps) {
  std::vector<at::Tensor> rows;
  for (const double step : steps) {
    std::vector<at::Tensor> weights;
    for (size_t i = 0; i < members.size(); ++i) {
      weights.push_back(add_without_bias(parameters_[i], members[i], step,
                                         {.key = rounding_.fold(i), .first_member = chunk_start}));
    }
    const auto loss = [&] {
      const Transforms transforms(members.front().size(0));
      for (auto& weight : weights) {
        weight = transforms.batch(weight);
      }
      return Unwrapped(loss_(weights));
    }();
    found_no_dependence_ = !loss.members;
    TORCH_CHECK(loss.members, "no LibTorch operator leads from a parameter to the loss");
    rows.push_back(loss.value.movedim(loss.members.value_or(0), 0));
  }
  return at::stack(rows);
}

}  // namespace fwdgrad::detail
