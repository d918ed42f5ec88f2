#include "fwdgrad/layers/layer_use.h"

#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include <algorithm>
#include <limits>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/layers/fast_product.h"

namespace fwdgrad::detail {
namespace {

/// A row counts as an outlier if its squared length is more than this many times the median.
constexpr double kOutlierSquares = 9;

/// A few layers of a language model get an input of hundreds of times the usual length at a
/// sequence's first token. A step along it would change that token's output so much that it undid
/// the rest. Dividing by its squared length keeps that change to the usual size.
at::Tensor with_outliers_damped(const at::Tensor& rows) {
  const auto squares = rows.square().sum(1, /*keepdim=*/true);
  const auto limit = squares.masked_fill(squares.eq(0), NAN).nanmedian().mul_(kOutlierSquares);
  return rows.mul(limit.div(squares).clamp_max_(1).nan_to_num_(1));
}

}  // namespace

int64_t LayerUse::places() const { return result.size() / result.shape.end()[layer.channels()]; }

at::Tensor LayerUse::whitened(const at::Tensor& given, double whitening) const {
  if (whitening == 0 || layer.kind != Layer::Kind::kLinear) {
    return given;
  }
  // X (I + w X^T X / m)^-1 equals (I + w X X^T / m)^-1 X, so the smaller matrix is inverted.
  const auto rows = with_outliers_damped(
      usable(layer.rows_of(given)).to(c10::promoteTypes(result.dtype, at::kFloat)));
  const bool is_wide = rows.size(0) <= rows.size(1);
  const auto wide = is_wide ? rows : rows.t();
  const auto gram = fast_linear(wide, wide).to(at::kDouble);
  const auto mean_eigenvalue = gram.diagonal().mean().clamp_min(std::numeric_limits<float>::min());
  gram.mul_(mean_eigenvalue.reciprocal().mul(whitening)).diagonal().add_(1);
  const auto identity = gram.new_ones({gram.size(0)}).diag();
  const auto root = at::linalg_solve_triangular(std::get<0>(at::linalg_cholesky_ex(gram)), identity,
                                                /*upper=*/false);
  const auto white = fast_linear(root.t().mm(root).to(rows.scalar_type()), wide.t());
  return (is_wide ? white : white.t()).reshape(given.sizes());
}

void LayerUse::add_weight_gradient(const at::Tensor& block, int64_t first_row,
                                   const at::Tensor& inputs, const at::Tensor& delta) const {
  const int64_t first = std::max(first_row, weight.first_row);
  const int64_t rows = std::min(first_row + block.size(0), weight.first_row + weight.rows) - first;
  if (rows <= 0) {
    return;
  }
  const WeightPart part{
      .first_row = first - first_row, .rows = rows, .rows_are_inputs = weight.rows_are_inputs};
  const int64_t skipped = first - weight.first_row;
  if (rows == weight.rows) {
    layer.add_gradient(part.of(block), inputs, delta);
  } else if (!weight.rows_are_inputs) {
    layer.add_gradient(part.of(block), inputs, delta.narrow(layer.channels(), skipped, rows));
  } else if (layer.kind != Layer::Kind::kLookup) {
    layer.add_gradient(part.of(block), inputs.narrow(layer.channels(), skipped, rows), delta);
  } else {
    const auto indices = inputs.sub(skipped);
    const auto within = indices.clamp(0, rows - 1);
    const Layer shifted{.kind = layer.kind, .padding_row = layer.padding_row - skipped};
    shifted.add_gradient(part.of(block), within,
                         delta.masked_fill(indices.ne(within).unsqueeze(-1), 0));
  }
}

at::Tensor LayerUse::bias_gradient(const at::Tensor& delta) const {
  return (layer.kind == Layer::Kind::kConvolution ? delta.flatten(2).sum(2)
                                                  : delta.reshape({-1, delta.size(-1)}))
      .sum(0);
}

}  // namespace fwdgrad::detail
