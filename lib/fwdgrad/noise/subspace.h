// Guided ES (Maheswaranathan et al. 2019, arXiv:1806.10230) draws part of each direction from the
// span of a few surrogate gradients. With an orthonormal basis U, the covariance is
//
//     C = a I + (1 - a) (D / k) U U^T,
//
// which is D times theirs, so that a direction keeps the length sqrt(D) and sigma its meaning.
#pragma once

#include <ATen/core/Tensor.h>

namespace fwdgrad::detail {

/// Vectors are `[..., D]`, and each problem has its own U.
struct Subspace {
  /// `[k, ..., D]`. A surrogate that adds no direction leaves a zero row.
  at::Tensor basis;
  /// C = outside I + inside U U^T, both `[..., 1]`. Where U is empty, C = I.
  at::Tensor outside;
  at::Tensor inside;

  /// `surrogates` is `[k, ..., D]`, and `mix` is a.
  static Subspace spanning(const at::Tensor& surrogates, double mix);

  /// U U^T v.
  [[nodiscard]] at::Tensor project(const at::Tensor& v) const;
  /// C^-1 v.
  [[nodiscard]] at::Tensor whiten(const at::Tensor& v) const;
};

}  // namespace fwdgrad::detail
