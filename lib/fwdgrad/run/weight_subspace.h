// The part of one weight matrix's Gaussian noise that a batch can see.
//
// The matrix e is q x p. Its layers' inputs, one below another, are X = U Q^T, and they see only
// Z = Q^T e^T, as noise/reduced_draw.h explains. An embedding also sees the rows that it looks up.
// What Z leaves open of those is R (I - Q Q^T), where R is standard normal too. So tied weights
// need Z and R, a plain layer only Z, and a plain embedding only R.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "fwdgrad/layers/layer.h"
#include "fwdgrad/layers/weight_matrix.h"
#include "fwdgrad/noise/reduced_draw.h"

namespace fwdgrad::detail {

/// Its small coordinates are Z, `[rows of X, q]`, and then R, `[indices, p]`, in one vector.
class WeightSubspace {
 public:
  /// The parameter has `shape`. `draw` is null if there is no X, and `indices` is undefined if
  /// nothing is looked up.
  WeightSubspace(std::vector<int64_t> shape, const WeightMatrix& matrix,
                 std::shared_ptr<const ReducedDraw> draw, const at::Tensor& indices);

  [[nodiscard]] int64_t size() const {
    return (rows_ * matrix_.outputs) + (lookups_ * matrix_.inputs);
  }

  /// Adds the offsets of the members' `small` noise, for a use whose input starts at `first` in X,
  /// or among the indices.
  void add(const OffsetUse& use, const at::Tensor& small, int64_t first,
           const at::Tensor& outputs) const;

  /// As in `Reduction`.
  [[nodiscard]] at::Tensor embed(const at::Tensor& small) const;
  [[nodiscard]] at::Tensor project(const at::Tensor& full) const;
  [[nodiscard]] at::Tensor lift(const at::Tensor& sum, const at::Tensor& slopes, Key key) const;

 private:
  [[nodiscard]] at::Tensor z_of(const at::Tensor& small) const;
  [[nodiscard]] at::Tensor r_of(const at::Tensor& small) const;
  /// Returns `rows` times I - Q Q^T.
  [[nodiscard]] at::Tensor unseen(const at::Tensor& rows) const;
  /// Gives the rows of `matrix` that are looked up the unseen part of the R in `small`, and returns
  /// it in the parameter's shape.
  [[nodiscard]] at::Tensor with_looked_up_rows(const at::Tensor& matrix,
                                               const at::Tensor& small) const;

  std::vector<int64_t> shape_;
  WeightMatrix matrix_;
  std::shared_ptr<const ReducedDraw> draw_;
  int64_t rows_;
  int64_t lookups_ = 0;
  at::Tensor indices_;
  /// For each index, the place of its first occurrence, whose row of R all its occurrences share.
  at::Tensor slots_;
  /// `[indices, 1]`: whether it is a later occurrence, whose own row of R goes unused.
  at::Tensor is_repeat_;
};

}  // namespace fwdgrad::detail
