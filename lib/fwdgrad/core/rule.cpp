#include "fwdgrad/core/rule.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <limits>

namespace fwdgrad {
namespace {

/// For each loss, how many of those in its last dimension are lower, and how many are not higher.
struct Standing {
  at::Tensor below;
  at::Tensor not_above;
};

Standing standing_of(const char* caller, const at::Tensor& losses) {
  TORCH_CHECK_VALUE(losses.dim() > 0 && losses.size(-1) > 1, caller,
                    ": it takes two losses or more, but got the shape ", losses.sizes(), ".");
  const auto values = detail::failures_last(losses).contiguous();
  const auto sorted = std::get<0>(values.sort(-1));
  return {.below = at::searchsorted(sorted, values, /*out_int32=*/false, /*right=*/false),
          .not_above = at::searchsorted(sorted, values, /*out_int32=*/false, /*right=*/true)};
}

}  // namespace

at::Tensor detail::failures_last(const at::Tensor& losses) {
  constexpr double kLast = std::numeric_limits<double>::infinity();
  return losses.detach().to(at::kDouble).nan_to_num(kLast, kLast, kLast);
}

at::Tensor centred_ranks(const at::Tensor& losses) {
  const auto [below, not_above] = standing_of("fwdgrad::centred_ranks", losses);
  const int64_t count = losses.size(-1);
  const auto dtype = c10::promoteTypes(losses.scalar_type(), at::kFloat);
  return (below + not_above - count).to(dtype) / (2 * (count - 1));
}

at::Tensor nes_utilities(const at::Tensor& losses) {
  const auto [below, not_above] = standing_of("fwdgrad::nes_utilities", losses);
  const auto count = static_cast<double>(losses.size(-1));
  // Entry k of `sums` is the total utility of the k best. The last is exactly zero, so losses that
  // all tie give no step.
  const auto places = at::arange(count + 1, losses.options().dtype(at::kDouble));
  const auto weights = places.div((count / 2) + 1).log_().neg_().clamp_min_(0);
  weights[0].zero_();
  const auto totals = weights.cumsum(0);
  const auto sums = (totals / totals[-1]) - (places / places[-1]);
  const auto utilities = (sums.take(not_above) - sums.take(below)) / (not_above - below);
  return utilities.to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
}

}  // namespace fwdgrad
