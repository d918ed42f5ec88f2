#include "fwdgrad/noise/subspace.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

namespace fwdgrad::detail {

Subspace Subspace::spanning(const at::Tensor& surrogates, double mix) {
  // What is left of a unit vector below this may be the rounding of float32.
  constexpr double kNewDirection = 1e-4;
  const auto length = [](const at::Tensor& v) { return v.square().sum(-1, true).sqrt(); };

  Subspace result{.basis = at::zeros_like(surrogates), .outside = {}, .inside = {}};
  for (int64_t i = 0; i < surrogates.size(0); ++i) {
    auto v = surrogates[i] / surrogates[i].abs().amax(-1, /*keepdim=*/true);
    v = (v / length(v)).nan_to_num_(0, 0, 0);
    v -= result.project(v);
    v -= result.project(v);  // Gram-Schmidt is accurate only when it is done twice.
    const auto rest = length(v);
    result.basis[i].copy_((v / rest).masked_fill_(rest < kNewDirection, 0));
  }
  const auto rank = length(result.basis).sum(0).round();
  result.outside = rank.new_full(rank.sizes(), mix).masked_fill_(rank == 0, 1);
  result.inside = (1 - result.outside) * surrogates.size(-1) / rank.clamp_min(1);
  return result;
}

at::Tensor Subspace::project(const at::Tensor& v) const {
  return ((basis * v).sum(-1, /*keepdim=*/true) * basis).sum(0);
}

at::Tensor Subspace::whiten(const at::Tensor& v) const {
  return (v - (inside / (inside + outside) * project(v))) / outside;
}

}  // namespace fwdgrad::detail
