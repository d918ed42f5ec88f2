#include "fwdgrad/operators/tangent_formulas.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/linalg_cholesky.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/norm_except_dim.h>
#include <ATen/ops/where.h>

#include <limits>
#include <vector>

namespace fwdgrad::detail::formulas {
namespace {

at::Tensor tangent_of(const at::Tensor& dual) {
  return std::get<1>(at::_unpack_dual(dual, kOnlyDualLevel));
}

at::Tensor with_hermitian_tangent(const Invocation& call) {
  const auto tangent = call.tangent(0);
  return with_tangent(call.value(0), (tangent + tangent.mH()) / 2);
}

at::Tensor reduced_loss(const at::Tensor& terms, int64_t reduction) {
  if (reduction == at::Reduction::None) {
    return terms;
  }
  return reduction == at::Reduction::Mean ? terms.mean() : terms.sum();
}

/// The leading part of `source` that `index` covers, which is all that a scatter reads.
at::Tensor scattered_part(at::Tensor source, const at::Tensor& index) {
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    source = source.narrow(dim, 0, index.dim() == 0 ? 1 : index.size(dim));
  }
  return source.reshape(index.sizes());
}

}  // namespace

torch::jit::Stack keep_zero_tangents(const Invocation& call) {
  const Invocation plain = call.without_tangents();
  at::Tensor value;
  at::Tensor sum;
  // One argument at a time, or a NaN from one would be hidden in the sum with the other's term.
  for (size_t place = 0; place < call.arguments.size(); ++place) {
    if (has_tangent(call.arguments[place])) {
      const auto [result, tangent] =
          at::_unpack_dual(plain.with(place, call.arguments[place]).result(), kOnlyDualLevel);
      const auto term = at::where(call.tangent(place).to(at::kBool), tangent, 0);
      sum = sum.defined() ? sum + term : term;
      value = result;
    }
  }
  return {with_tangent(value, sum)};
}

torch::jit::Stack hermitian_tangent(const Invocation& call) {
  const auto& matrix = call.tensor(0);
  const bool square = matrix.dim() >= 2 && matrix.size(-1) == matrix.size(-2);
  // LibTorch explains a wrong shape better than the transpose would.
  return square ? call.with(0, with_hermitian_tangent(call)).results() : call.results();
}

// Backprop takes the derivative at the origin to be zero.
torch::jit::Stack atan2(const Invocation& call) {
  const auto origin = (call.value(0).square() + call.value(1).square()) == 0;
  const auto [value, tangent] = at::_unpack_dual(call.result(), kOnlyDualLevel);
  return {with_tangent(value, at::where(origin, 0, tangent))};
}

// LibTorch multiplies the target's tangent by logit(p) even if there is none, and so gives NaN as
// soon as a sigmoid rounds to 0 or 1.
torch::jit::Stack binary_cross_entropy(const Invocation& call) {
  // LibTorch's bounds on the derivative's denominator and on the logarithms.
  constexpr float kLeastVariance = 1e-12F;
  constexpr double kLeastLog = -100;
  const auto value = call.without_tangents().result();
  const auto p = call.value(0);
  // The two may differ in dimensions of size 1.
  const auto like_p = [&](const at::Tensor& x) {
    return x.numel() == p.numel() ? x.reshape_as(p) : x;
  };
  auto tangent =
      call.tangent(0) * ((p - like_p(call.value(1))) / (p * (1 - p)).clamp_min(kLeastVariance));
  if (has_tangent(call.arguments[1])) {
    const auto slope = (-p).log1p().clamp_min(kLeastLog) - p.log().clamp_min(kLeastLog);
    tangent = tangent + (like_p(call.tangent(1)) * slope);
  }
  if (holds_tensor(call.arguments[2])) {
    tangent = tangent * call.value(2);
  }
  return {with_tangent(value, reduced_loss(tangent, call.arguments[3].toInt()))};
}

// The derivative in the target is infinite where that is zero.
torch::jit::Stack kl_div(const Invocation& call) {
  const auto terms = keep_zero_tangents(call.with(2, int64_t{at::Reduction::None}));
  return {reduced_loss(terms[0].toTensor(), call.arguments[2].toInt())};
}

// The deprecated spelling of linalg_cholesky has no forward-mode rule at all.
torch::jit::Stack cholesky(const Invocation& call) {
  return {at::linalg_cholesky(with_hermitian_tangent(call), call.arguments[1].toBool())};
}

// X = (L L^H)^-1 has the tangent -X (dL L^H + L dL^H) X. Like backprop, this uses all of L.
torch::jit::Stack cholesky_inverse(const Invocation& call) {
  const bool upper = call.arguments[1].toBool();
  const auto inverse = call.without_tangents().result();
  const auto lower = upper ? call.value(0).mH() : call.value(0);
  const auto tangent = upper ? call.tangent(0).mH() : call.tangent(0);
  const auto half = inverse.matmul(tangent).matmul(lower.mH().matmul(inverse));
  return {with_tangent(inverse, -(half + half.mH()))};
}

// The tangent of y[i] is the sum over j <= i of exp(x[j] - y[i]) dx[j]. LibTorch shifts all of x by
// one maximum, which loses the early terms. Here the sum stays in logarithms, one sign at a time.
torch::jit::Stack logcumsumexp(const Invocation& call) {
  const int64_t dim = call.arguments[1].toInt();
  const auto x = call.value(0);
  const auto y = call.without_tangents().result();
  const auto shift = y.masked_fill(y == -std::numeric_limits<double>::infinity(), 0);
  const auto sum = [&](const at::Tensor& terms) {
    return ((x + terms.log()).logcumsumexp(dim) - shift).exp();
  };
  const auto dx = call.tangent(0);
  return {with_tangent(y, x.is_complex() ? sum(dx) : sum(dx.relu()) - sum((-dx).relu()))};
}

// The product is linear in each factor. LibTorch has no forward-mode rule for it.
torch::jit::Stack grouped_mm(const Invocation& call) {
  const Invocation plain = call.without_tangents();
  at::Tensor tangent;
  for (const size_t factor : {0, 1}) {
    if (has_tangent(call.arguments[factor])) {
      const auto term = plain.with(factor, call.tangent(factor)).result();
      tangent = tangent.defined() ? tangent + term : term;
    }
  }
  return {with_tangent(plain.result(), tangent)};
}

// At zero, backprop takes the slope from the left, and LibTorch's forward rule from the right.
torch::jit::Stack prelu(const Invocation& call) {
  const auto value = call.without_tangents().result();
  const auto x = call.value(0);
  std::vector<int64_t> by_channel(x.dim(), 1);
  if (x.dim() > 1) {
    by_channel[1] = -1;
  }
  auto tangent = call.tangent(0) * at::where(x > 0, 1, call.value(1).reshape(by_channel));
  if (has_tangent(call.arguments[1])) {
    tangent = tangent.addcmul(call.tangent(1).reshape(by_channel), x.clamp_max(0));
  }
  return {with_tangent(value, tangent)};
}

// The derivative in each factor is the product of the others. That is the product of the non-zero
// factors divided by this one, unless another factor is zero.
torch::jit::Stack scatter_product(const Invocation& call) {
  const int64_t dim = call.arguments[1].toInt();
  const auto& index = call.tensor(2);
  const auto value = call.without_tangents().result();
  if (index.numel() == 0) {
    return {with_tangent(value, call.tangent(0).clone())};
  }
  const bool include_self = call.arguments[5].toBool();
  const auto self = include_self ? call.value(0) : call.value(0).scatter(dim, index, 1);
  const auto self_tangent = include_self ? call.tangent(0) : call.tangent(0).scatter(dim, index, 0);
  const auto source = scattered_part(call.value(3), index);

  const auto is_zero = [](const at::Tensor& x) { return (x == 0).to(at::kLong); };
  const auto non_zero = [](const at::Tensor& x) { return x.masked_fill(x == 0, 1); };
  const auto zeros = is_zero(self).scatter_add(dim, index, is_zero(source));
  const auto product = non_zero(self).scatter_reduce(dim, index, non_zero(source), "prod");
  const auto by_self = at::where(zeros == is_zero(self), product / non_zero(self), 0);
  const auto by_source = at::where(zeros.gather(dim, index) == is_zero(source),
                                   product.gather(dim, index) / non_zero(source), 0);
  const auto terms = by_source * scattered_part(call.tangent(3), index);
  return {with_tangent(value, (by_self * self_tangent).scatter_add(dim, index, terms))};
}

// Some releases let the unused triangle's tangent through, and ignore `transpose`.
torch::jit::Stack triangular_solve(const Invocation& call) {
  const auto values = call.without_tangents().results();
  const bool transpose = call.arguments[3].toBool();
  const auto solution = at::linalg_solve_triangular(
      transpose ? call.tensor(1).mT() : call.tensor(1), call.tensor(0),
      /*upper=*/call.arguments[2].toBool() != transpose, /*left=*/true, call.arguments[4].toBool());
  return {with_tangent(values[0].toTensor(), tangent_of(solution)),
          with_tangent(values[1].toTensor(), call.tangent(1).clone())};
}

// w = g v / |v| (Salimans and Kingma, 2016). The fused kernel has no forward-mode or batching rule.
torch::jit::Stack weight_norm(const Invocation& call) {
  const auto& v = call.tensor(0);
  const int64_t dim = call.arguments[2].toInt();
  const auto norm = dim == -1 ? at::linalg_vector_norm(v) : at::norm_except_dim(v, 2, dim);
  return {v * (call.tensor(1) / norm)};
}

// LibTorch's rule for these keeps the reduced dimensions, and then fails on its own tangent.
torch::jit::Stack whole_norm(const Invocation& call) {
  const auto& order = call.arguments[1];
  const bool converts = call.op.schema().overload_name() == "ScalarOpt_dtype";
  const auto x = converts ? call.tensor(0).to(call.arguments[2].toScalarType()) : call.tensor(0);
  return {at::linalg_vector_norm(x, order.isNone() ? 2 : order.toScalar())};
}

}  // namespace fwdgrad::detail::formulas
