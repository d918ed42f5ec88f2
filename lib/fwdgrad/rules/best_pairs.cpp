#include "fwdgrad/rules/best_pairs.h"

#include <ATen/TensorOperators.h>

#include <cmath>

namespace fwdgrad {

BestPairs::BestPairs(int64_t kept) : kept_(kept) {
  TORCH_CHECK_VALUE(kept >= 1 && kept <= int64_t{1} << 32,
                    "fwdgrad::BestPairs: it must keep from 1 to 2^32 pairs, but keeps ", kept, ".");
}

at::Tensor BestPairs::coefficients(const Readings& readings) const {
  const auto losses = readings.losses().to(at::kDouble);
  TORCH_CHECK_VALUE(losses.size(-2) == 2,
                    "fwdgrad::BestPairs: it needs pairs. Set the probe to fwdgrad::Antithetic.");
  const auto whole = losses.isfinite().all(-2);
  const auto order = losses.amin(-2).where(whole, INFINITY).argsort(/*stable=*/true, -1);
  const auto is_kept = (order.argsort() < kept_).logical_and_(whole);

  const auto kept = losses.where(is_kept.unsqueeze(-2), NAN);
  const auto centred = kept - kept.nanmean({-2, -1}, /*keepdim=*/true);
  const auto spread = centred.square().nanmean({-2, -1}).sqrt().unsqueeze(-1);
  return (kept.select(-2, 0) - kept.select(-2, 1)) / (spread * is_kept.sum(-1, /*keepdim=*/true));
}

}  // namespace fwdgrad
