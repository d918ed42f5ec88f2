#include "fwdgrad/trace/repeat_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// How many losses the scatter is taken from.
constexpr size_t kRepeats = 32;

/// The differences must be this many times what scatter alone would make. By the F distribution,
/// pure scatter then passes about one time in 10,000.
double least_ratio(int64_t members) {
  return 2 + (2.5 / static_cast<double>(std::max<int64_t>(members - 1, 1)));
}

double root_mean(const at::Tensor& squares) { return std::sqrt(squares.nanmean().item<double>()); }

}  // namespace

bool losses_differ(const at::Tensor& left, const at::Tensor& right) {
  const double rounding = 8 * epsilon_of(left.scalar_type());
  return left.sizes() != right.sizes() || !left.allclose(right, rounding, 0, /*equal_nan=*/true);
}

void RepeatCheck::refuse_other_batches() const {
  // Some kernels of a GPU add in any order, which a deep model of 16 bits magnifies.
  const at::Tensor& first = losses_[0];
  const bool is_rounding = !first.is_cpu() && first.sizes() == losses_[1].sizes() &&
                           !first.sub(losses_[1]).norm().gt(first.norm().mul(1e-3)).item<bool>();
  TORCH_CHECK_VALUE(
      is_rounding || !differs(),
      "fwdgrad::Estimator: the loss does not repeat, so perturbed activations would "
      "join one call's inputs to another call's slopes. Draw the batch and any random "
      "numbers outside the closure.");
}

void RepeatCheck::refuse_carried_state() const {
  TORCH_CHECK_VALUE(!differs(),
                    "fwdgrad::Estimator: the loss does not repeat, because the closure reads a "
                    "tensor that it assigned in an earlier call, such as a hidden state or a "
                    "cache. It is called several times in a step, so that state has moved on too "
                    "far. Assign the new state after the step, or update it in place with copy_. "
                    "To learn effects across steps, use fwdgrad::PersistentES. If every call is "
                    "meant to move it on, set `accept_noisy_loss`.");
}

void RepeatCheck::refuse_if_swamping(const at::Tensor& differences) {
  if (losses_[0].sizes() != losses_[1].sizes() ||
      losses_[0].allclose(losses_[1], 0, 0, /*equal_nan=*/true)) {
    return;
  }
  // These come after the population's losses, so that a drift shows at its full size.
  while (losses_.size() < kRepeats) {
    losses_.push_back(loss_());
  }
  const double scatter = root_mean(2 * at::stack(losses_).to(at::kDouble).var(0));
  // Members that share a run share its scatter, so only their spread shows the perturbations.
  const int64_t members = differences.size(0);
  const auto each = differences.to(at::kDouble);
  const double signal = root_mean(
      members == 1 ? each.square() : each.sub(each.nanmean(0)).square() * members / (members - 1));
  TORCH_CHECK_VALUE(!(signal < least_ratio(members) * scatter),
                    "fwdgrad::Estimator: the loss does not repeat. Two calls at the same weights "
                    "differ by about ",
                    scatter, ", and the perturbed ones by only ", signal,
                    ", so the slopes would be mostly noise. Draw the batch and any random numbers "
                    "outside the closure, or raise sigma. If the loss is meant to be this noisy, "
                    "set `accept_noisy_loss`.");
}

}  // namespace fwdgrad::detail
