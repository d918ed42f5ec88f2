#include "fwdgrad/noise/reduced_draw.h"

#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include <limits>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/noise/noise_tensor.h"

namespace fwdgrad::detail {

std::string ReducedDraw::dense_reason(int64_t examples, int64_t inputs, int64_t units,
                                      int64_t population) {
  if (examples > inputs) {
    return "the batch has more rows than the layer has inputs";
  }
  // Counted in products of one unit's dense noise with the batch: the dense draw takes S H, the
  // lift 2 H, and the factorisation about 6 B. The reduced draw itself takes S H B / 2n.
  const int64_t saved = population * units * ((2 * inputs) - examples) / (2 * inputs);
  return saved >= (2 * units) + (6 * examples) ? "" : kNotWorthIt;
}

ReducedDraw::ReducedDraw(const at::Tensor& inputs, Bias bias, [[maybe_unused]] bool plain) {
  const int64_t examples = inputs.size(0);
  const int64_t features = inputs.size(1);
  const int64_t size = features + (bias == Bias::kLastColumn ? 1 : 0);
  // Raising the diagonal past its rounding error lets Cholesky through repeated rows, with no pivot
  // and no branch. It is as if each example had one more input of its own, a millionth of its
  // length. U Q^T is still X, so the estimate stays unbiased.
  constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
  const double raise = 1 + (4 * kEpsilon * static_cast<double>(examples + features));
#ifdef FWDGRAD_HAS_HIGHWAY
  if (!plain && inputs.is_cpu()) {
    simd_ = simd_factors(inputs, size, raise);
    factor_ = simd_->lower.narrow(1, 0, examples).t();
    basis_ = simd_->basis.narrow(1, 0, size);
    return;
  }
#endif

  // Forming X X^T squares the condition number, so this is float64 whatever the model's dtype.
  const auto x = inputs.new_empty({examples, size}, at::kDouble);
  x.narrow(1, 0, features).copy_(inputs);
  if (size > features) {
    x.select(1, features).fill_(1);
  }
  const auto gram = x.mm(x.t());
  gram.diagonal().mul_(raise);
  if (size == features) {
    gram.diagonal().add_(kLeastDiagonal);
  }

  // Reversing the examples makes the factor upper triangular. The kernels then pad its short end.
  const auto upper = std::get<0>(at::linalg_cholesky_ex(gram.flip({0, 1}))).flip({0, 1});
  basis_ = at::linalg_solve_triangular(upper, x, /*upper=*/true).to(inputs).nan_to_num_(0, 0, 0);
  // Only an example that is not finite makes Cholesky fail. However far that gets, the example's
  // entry on the diagonal is not finite either, so every slope fails as it would with a dense draw.
  factor_ = upper.to(inputs);
}

at::Tensor ReducedDraw::lift(const at::Tensor& sum, const at::Tensor& slopes, Key key,
                             int64_t first_unit) const {
#ifdef FWDGRAD_HAS_HIGHWAY
  if (simd_) {
    return simd_lift(*simd_, sum, slopes, key, first_unit);
  }
#endif
  const Stream stream{.key = key.value, .member = static_cast<uint32_t>(first_unit)};
  const auto residual = noise_tensor(stream, sum.size(0), basis_.size(1), sum.device())
                            .to(sum)
                            .mul_(usable(slopes).norm());
  return residual.addmm_(sum.addmm(residual, basis_.t(), /*beta=*/1, /*alpha=*/-1), basis_);
}

}  // namespace fwdgrad::detail
