// Private LibTorch API: functorch, which is what Python's torch.func.vmap and jvp run on.
#include "fwdgrad/general/batched.h"

#include <ATen/functorch/BatchedFallback.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/_make_dual.h>
#include <ATen/ops/stack.h>

#include "fwdgrad/general/dual_level.h"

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
    // cross_entropy, among others, is batched by an inner loop that warns on every call.
    ft::setVmapFallbackWarningEnabled(false);
  }

  ~Transforms() {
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
  bool warned_ = ft::isVmapFallbackWarningEnabled();
};

/// Returns the plain tensor behind a scalar: `[members]` if it differs between them, else `[]`.
at::Tensor unwrap(at::Tensor scalar) {
  if (const auto* wrapper = ft::maybeGetTensorWrapper(scalar)) {
    scalar = at::Tensor(wrapper->value());
  }
  const auto* batched = ft::maybeGetBatchedImpl(scalar);
  return batched != nullptr ? batched->value() : scalar;
}

}  // namespace

Evaluator::Tangents BatchedEvaluator::tangents(at::TensorList members) {
  const Transforms transforms(members.front().size(0));
  const DualLevel level;
  std::vector<at::Tensor> duals;
  for (size_t i = 0; i < members.size(); ++i) {
    duals.push_back(at::_make_dual(parameters_[i], transforms.batch(members[i]), level.id()));
  }
  const auto [loss, tangent] = level.unpack(runner_.run(parameters_, duals));
  Tangents result{.loss = unwrap(loss), .slopes = unwrap(tangent)};
  TORCH_CHECK(result.loss.dim() == 0 && result.slopes.dim() == 1,
              "the loss's tangent is the same for all members");
  return result;
}

at::Tensor BatchedEvaluator::losses(at::TensorList members, const std::vector<double>& steps) {
  std::vector<at::Tensor> rows;
  for (const double step : steps) {
    std::vector<at::Tensor> weights;
    for (size_t i = 0; i < members.size(); ++i) {
      weights.push_back(parameters_[i].add(members[i], step));
    }
    const Transforms transforms(members.front().size(0));
    for (auto& weight : weights) {
      weight = transforms.batch(weight);
    }
    rows.push_back(unwrap(runner_.run(parameters_, weights)));
    found_no_dependence_ = rows.back().dim() == 0;
    TORCH_CHECK(!found_no_dependence_, "no LibTorch operator leads from a parameter to the loss");
  }
  return at::stack(rows);
}

}  // namespace fwdgrad::detail
