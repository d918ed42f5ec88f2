#include "fwdgrad/trace/repeat_check.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

/// How many losses the scatter is taken from.
constexpr size_t kRepeats = 16;
/// The differences must be this many times what scatter alone would make. Pure scatter passes one
/// time in 16 with one member, and one time in 50 with four, by the F distribution.
constexpr double kLeastRatio = 2;

double root_mean(const at::Tensor& squares) { return std::sqrt(squares.nanmean().item<double>()); }

}  // namespace

bool RepeatCheck::differs() const {
  const double rounding = 8 * epsilon_of(losses_[0].scalar_type());
  return losses_[0].sizes() != losses_[1].sizes() ||
         !losses_[0].allclose(losses_[1], rounding, 0, /*equal_nan=*/true);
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
  const double signal = root_mean(differences.to(at::kDouble).square());
  TORCH_CHECK_VALUE(!(signal < kLeastRatio * scatter),
                    "fwdgrad::Estimator: the loss does not repeat. Two calls at the same weights "
                    "differ by about ",
                    scatter, ", and the perturbed ones by only ", signal,
                    ", so the slopes would be mostly noise. Draw the batch and any random numbers "
                    "outside the closure, or raise sigma. If the loss is meant to be this noisy, "
                    "set `accept_noisy_loss`.");
}

}  // namespace fwdgrad::detail
