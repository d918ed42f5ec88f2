// Low-rank noise that is kept as its factors (Sarkar et al. 2025, arXiv:2511.16652).
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "fwdgrad/core/layout.h"

namespace fwdgrad::detail {

/// Some members' noise for one matrix, each of which is A R^T / sqrt(r).
struct Factors {
  /// `drawn` is as from `Sampler::factor_directions`, for a matrix of `rows` rows.
  Factors(const at::Tensor& drawn, int64_t rows)
      : left(drawn.slice(-1, 0, rows)),
        right(drawn.slice(-1, rows)),
        scale(1 / std::sqrt(static_cast<double>(drawn.size(-2)))) {}

  /// A^T and R^T: `[members, r, rows]` and `[members, r, columns]`.
  at::Tensor left;
  at::Tensor right;
  double scale;

  /// Returns each member's noise: `[members, rows, columns]`.
  [[nodiscard]] at::Tensor formed() const {
    return left.div(std::sqrt(left.size(-2))).mT().matmul(right);
  }

  /// Returns a left factor, `[rows, members * r]`, whose product with all rows of `right` is the
  /// sum of the members' noise, each times one of `weights`.
  [[nodiscard]] at::Tensor weighted_left(const at::Tensor& weights) const {
    return left.mul(weights.to(left.scalar_type()).mul(scale).view({-1, 1, 1})).flatten(0, 1).t();
  }
};

/// Adds a chunk of `members`, each times its weight, to `sums`, which starts out empty. They are as
/// from `Sampler::factor_directions`, and the sums have the shapes of `layout`.
void add_factor_products(std::vector<at::Tensor>& sums, const Layout& layout,
                         at::TensorList members, const at::Tensor& weights);

}  // namespace fwdgrad::detail
