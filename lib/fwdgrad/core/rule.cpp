#include "fwdgrad/core/rule.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/searchsorted.h>

#include <limits>

namespace fwdgrad {

at::Tensor centred_ranks(const at::Tensor& losses) {
  TORCH_CHECK_VALUE(losses.dim() > 0 && losses.size(-1) > 1,
                    "fwdgrad::centred_ranks: it takes two losses or more, but got the shape ",
                    losses.sizes(), ".");
  constexpr double kLast = std::numeric_limits<double>::infinity();
  const auto values = losses.detach().to(at::kDouble).nan_to_num(kLast, kLast, kLast).contiguous();
  const auto sorted = std::get<0>(values.sort(-1));
  const auto below = at::searchsorted(sorted, values, /*out_int32=*/false, /*right=*/false);
  const auto not_above = at::searchsorted(sorted, values, /*out_int32=*/false, /*right=*/true);
  const int64_t count = losses.size(-1);
  const auto dtype = c10::promoteTypes(losses.scalar_type(), at::kFloat);
  return (below + not_above - count).to(dtype) / (2 * (count - 1));
}

}  // namespace fwdgrad
