#include "fwdgrad/run/weight_subspace.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/layers/fast_product.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {

WeightSubspace::WeightSubspace(std::vector<int64_t> shape, const WeightMatrix& matrix,
                               std::shared_ptr<const ReducedDraw> draw, const at::Tensor& indices)
    : shape_(std::move(shape)),
      matrix_(matrix),
      draw_(std::move(draw)),
      rows_(draw_ ? draw_->factor().size(0) : 0) {
  if (!indices.defined()) {
    return;
  }
  lookups_ = indices.numel();
  indices_ = indices.to(at::kLong);
  const auto places = at::arange(lookups_, indices_.options());
  slots_ = indices_.new_full({matrix_.outputs}, lookups_)
               .scatter_reduce_(0, indices_, places, "amin")
               .index_select(0, indices_);
  is_repeat_ = slots_.ne(places).unsqueeze(1);
}

void WeightSubspace::add(const OffsetUse& use, const at::Tensor& small, int64_t first,
                         const at::Tensor& outputs) const {
  const int64_t channels = use.layer.channels();
  const int64_t count = outputs[0].numel() / outputs.size(channels);
  if (use.layer.kind == Layer::Kind::kLookup) {
    const auto indices = indices_.narrow(0, first, count);
    auto rows = unseen(r_of(small).index_select(1, slots_.narrow(0, first, count)));
    if (draw_) {
      rows.add_(z_of(small).index_select(2, indices).mT().matmul(draw_->basis()));
    }
    rows.masked_fill_(indices.eq(use.layer.padding_row).unsqueeze(1), 0);
    outputs.add_(rows.view_as(outputs), use.scale);
    return;
  }
  // U is upper triangular, so these rows of it have only zeros before the column `first`.
  const auto factor = draw_->factor().narrow(0, first, count).slice(1, first);
  const auto all = z_of(small).slice(1, first);
  const auto z = matrix_.is_transpose ? all : all.narrow(2, use.part.first_row, use.part.rows);
  const auto by_place = outputs.movedim(channels, -1);
  const auto sums = channels == -1 ? outputs : by_place.new_zeros(by_place.sizes());
  add_triangular_products(sums.view({z.size(0), count, -1}), factor.mul(use.scale), z);
  if (channels != -1) {
    by_place.add_(sums);
  }
}

at::Tensor WeightSubspace::embed(const at::Tensor& small) const {
  return with_looked_up_rows(draw_ ? large_product(z_of(small).t(), draw_->basis())
                                   : small.new_zeros({matrix_.outputs, matrix_.inputs}),
                             small);
}

at::Tensor WeightSubspace::project(const at::Tensor& full) const {
  const auto matrix = matrix_.is_transpose ? full.flatten(1).t() : full.flatten(1);
  std::vector<at::Tensor> parts;
  if (draw_) {
    parts.push_back(large_product(draw_->basis(), matrix.t()).flatten());
  }
  if (lookups_ > 0) {
    parts.push_back(unseen(matrix.index_select(0, indices_)).masked_fill_(is_repeat_, 0).flatten());
  }
  return at::cat(parts);
}

at::Tensor WeightSubspace::lift(const at::Tensor& sum, const at::Tensor& slopes, Key key) const {
  const auto cast = slopes.to(sum.scalar_type());
  if (draw_) {
    return with_looked_up_rows(draw_->lift(z_of(sum).t(), cast, key), sum);
  }
  const auto noise =
      noise_tensor({.key = key.value}, matrix_.outputs, matrix_.inputs, sum.device());
  return with_looked_up_rows(noise.to(sum.scalar_type()).mul_(usable(cast).norm()), sum);
}

at::Tensor WeightSubspace::z_of(const at::Tensor& small) const {
  return small.slice(-1, 0, rows_ * matrix_.outputs).unflatten(-1, {rows_, matrix_.outputs});
}

at::Tensor WeightSubspace::r_of(const at::Tensor& small) const {
  return small.slice(-1, rows_ * matrix_.outputs).unflatten(-1, {lookups_, matrix_.inputs});
}

at::Tensor WeightSubspace::unseen(const at::Tensor& rows) const {
  return draw_ ? rows.sub(rows.matmul(draw_->basis().t()).matmul(draw_->basis())) : rows;
}

at::Tensor WeightSubspace::with_looked_up_rows(const at::Tensor& matrix,
                                               const at::Tensor& small) const {
  if (lookups_ > 0) {
    const auto change = unseen(r_of(small).sub(matrix.index_select(0, indices_)));
    matrix.index_add_(0, indices_, change.masked_fill_(is_repeat_, 0));
  }
  return (matrix_.is_transpose ? matrix.t() : matrix)
      .unflatten(1, at::IntArrayRef(shape_).slice(1));
}

}  // namespace fwdgrad::detail
