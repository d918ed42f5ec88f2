#include "fwdgrad/layers/layer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/im2col.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>

#include "fwdgrad/core/lazy_tensor.h"
#include "fwdgrad/core/measurer.h"
#include "fwdgrad/layers/fast_product.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kPatchValues = int64_t{1} << 20;
constexpr int64_t kProductValues = int64_t{1} << 19;

at::Tensor padded(const at::Tensor& images, const Layer::Window& window) {
  std::vector<int64_t> amounts;
  for (size_t axis = window.size.size(); axis-- > 0;) {
    amounts.insert(amounts.end(), {window.padding_before[axis], window.padding_after[axis]});
  }
  return at::constant_pad_nd(images, amounts);
}

at::Tensor convolve(const at::Tensor& images, const at::Tensor& weight,
                    const Layer::Window& window) {
  const std::vector<int64_t> zeros(window.size.size());
  const bool even = window.padding_before == window.padding_after;
  return at::convolution(even ? images : padded(images, window), weight, {}, window.stride,
                         even ? window.padding_before : zeros, window.dilation,
                         /*transposed=*/false, zeros, window.groups);
}

/// Returns `[images, channels * window's size, places]`.
at::Tensor patches_of(const at::Tensor& images, const Layer::Window& window) {
  // A sequence is an image of one row.
  const auto pair = [](const std::vector<int64_t>& values) {
    return std::vector{values.size() == 2 ? values.front() : 1, values.back()};
  };
  const auto whole = padded(images, window);
  return at::im2col(whole.dim() == 3 ? whole.unsqueeze(2) : whole, pair(window.size),
                    pair(window.dilation), {0, 0}, pair(window.stride));
}

/// Adds A^T B to `sum`. A CPU's fast product cannot add, so it forms a few rows at a time, in the
/// order of the sum's memory.
void add_outer_products(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  if (!sum.is_cpu()) {
    sum.addmm_(a.t(), b);
    return;
  }
  const bool by_rows = sum.stride(1) == 1;
  const auto target = by_rows ? sum : sum.t();
  const auto left = (by_rows ? a : b).t();
  const auto right = (by_rows ? b : a).contiguous().t();
  const int64_t rows = std::max<int64_t>(kProductValues / target.size(1), 1);
  for (int64_t first = 0; first < target.size(0); first += rows) {
    target.slice(0, first, first + rows)
        .add_(fast_linear(left.slice(0, first, first + rows), right));
  }
}

/// `weights` is `[members, k, rows of the table]`.
at::Tensor look_up_each(const Stacked& indices, const at::Tensor& weights, int64_t padding_row) {
  const auto all = indices.varies() ? indices.each : indices.shared.unsqueeze(0);
  const auto flat = all.reshape({all.size(0), -1, 1}).to(at::kLong);
  const auto rows = weights.mT().gather(1, flat.expand({weights.size(0), -1, weights.size(1)}));
  return rows.masked_fill_(flat.eq(padding_row), 0).view([&] {
    auto shape = all.sizes().vec();
    shape.front() = weights.size(0);
    shape.push_back(weights.size(1));
    return shape;
  }());
}

}  // namespace

int64_t Layer::channels() const {
  return kind == Kind::kFromLeft ? -2 : -1 - std::ssize(window.size);
}

at::Tensor Layer::apply(const at::Tensor& input, const at::Tensor& stored) const {
  const auto weight = kind == Kind::kLookup ? stored : stored.to(input.scalar_type());
  switch (kind) {
    case Kind::kLinear:
      return fast_linear(input, weight);
    case Kind::kFromLeft:
      return fast_linear(input.mT(), weight).mT().contiguous();
    case Kind::kLookup:
      return at::embedding(weight.t(), input);
    case Kind::kConvolution:
      break;
  }
  if (input.dim() == weight.dim()) {
    return convolve(input, weight, window);
  }
  return convolve(input.flatten(0, 1), weight, window).unflatten(0, input.sizes().slice(0, 2));
}

at::Tensor Layer::apply_each(const Stacked& input, const at::Tensor& weights) const {
  if (kind == Kind::kLookup) {
    return look_up_each(input, weights, padding_row);
  }
  const int64_t members = weights.size(0);
  const auto shaped = [&](const at::Tensor& matrix) {
    auto shape = window.size;
    shape.insert(shape.begin(), {matrix.size(0), -1});
    return matrix.reshape(shape);
  };
  if (!input.varies()) {
    // The members' weights, one below another, are one weight with more outputs. With groups, each
    // member gets its own copy of the input, so that a depthwise convolution keeps its fast kernel.
    Layer wider = *this;
    auto shared = input.shared;
    if (window.groups > 1) {
      wider.window.groups *= members;
      shared = at::cat(std::vector(members, shared), channels());
    }
    const auto all = wider.apply(shared, shaped(weights.flatten(0, 1)));
    const int64_t place = all.dim() + channels();
    return all.unflatten(place, {members, -1}).movedim(place, 0);
  }
  if (kind == Kind::kConvolution || has_large_products(weights)) {
    std::vector<at::Tensor> outputs;
    for (int64_t member = 0; member < members; ++member) {
      outputs.push_back(apply(input.each[member], shaped(weights[member])));
    }
    return members == 1 ? outputs.front().unsqueeze(0) : at::stack(outputs);
  }
  const auto rows = input.each.movedim(channels(), -1);
  auto shape = rows.sizes().vec();
  shape.back() = weights.size(1);
  const auto matrices = rows.reshape({members, -1, rows.size(-1)});
  // A batch of products of one row and one column is far slower than the same sums by element.
  const bool are_dots = matrices.size(1) == 1 && weights.size(1) == 1;
  const auto products = are_dots ? matrices.mul(weights).sum(2) : matrices.bmm(weights.mT());
  return products.view(shape).movedim(-1, channels());
}

void Layer::mix_into(const at::Tensor& outputs, const at::Tensor& inner, const at::Tensor& mixing,
                     double scale) const {
  // Both become `[members, places before the channels, channels, places after them]`.
  const int64_t after =
      c10::multiply_integers(outputs.sizes().slice(outputs.dim() + channels() + 1));
  if (window.groups > 1) {
    const int64_t members = outputs.size(0);
    const auto by_group = mixing.unflatten(2, {1, window.groups, -1, 1});
    const auto sources = inner.reshape({members, -1, window.groups, mixing.size(1), after});
    for (int64_t k = 0; k < mixing.size(1); ++k) {
      outputs.view({members, sources.size(1), window.groups, -1, after})
          .addcmul_(sources.narrow(3, k, 1), by_group.select(1, k), scale);
    }
    return;
  }
  const auto target = outputs.view({outputs.size(0), -1, mixing.size(2), after});
  const auto source = inner.reshape({inner.size(0), -1, mixing.size(1), after});
  if (mixing.size(1) == 1) {
    target.addcmul_(source, mixing.unsqueeze(3), scale);
  } else if (after == 1) {
    target.squeeze(3).baddbmm_(source.squeeze(3), mixing, /*beta=*/1, scale);
  } else {
    target.add_(mixing.mT().unsqueeze(1).matmul(source), scale);
  }
}

at::Tensor Layer::rows_of(const at::Tensor& input) const {
  const auto rows =
      kind == Kind::kConvolution ? patches_of(input, window).mT() : input.movedim(channels(), -1);
  return rows.reshape({-1, rows.size(-1)});
}

void Layer::add_gradient(const at::Tensor& sum, const at::Tensor& input,
                         const at::Tensor& delta) const {
  const auto by_place = [&] { return delta.movedim(channels(), -1).reshape({-1, sum.size(0)}); };
  if (kind == Kind::kLookup) {
    const auto indices = input.flatten();
    sum.t().index_add_(0, indices, by_place().masked_fill(indices.eq(padding_row).unsqueeze(1), 0));
    return;
  }
  // An example that failed has a delta of zero, and must add nothing whatever its input.
  const auto inputs = usable(input.to(delta.scalar_type()));
  if (kind != Kind::kConvolution) {
    add_outer_products(sum, by_place(), rows_of(inputs));
    return;
  }
  // An image's patches are many times its size, so a few images go at a time.
  const int64_t images = std::max<int64_t>(block_values_on(sum.device(), kPatchValues) /
                                               (delta[0][0].numel() * sum.size(1) * window.groups),
                                           1);
  const auto by_group = [&](const at::Tensor& values) {
    return values.flatten(2).movedim(0, 1).flatten(1).unflatten(0, {window.groups, -1});
  };
  for (int64_t first = 0; first < inputs.size(0); first += images) {
    const auto patches = patches_of(inputs.slice(0, first, first + images), window);
    sum.unflatten(0, {window.groups, -1})
        .baddbmm_(by_group(delta.slice(0, first, first + images)), by_group(patches).mT());
  }
}

void OffsetUse::add_through_32_bits(const at::Tensor& outputs,
                                    const std::function<void(const at::Tensor&)>& add) const {
  if (!has_16_bits(outputs)) {
    add(outputs);
    return;
  }
  const auto offsets = outputs.new_zeros(outputs.sizes(), at::kFloat);
  add(offsets);
  const auto flat = outputs.view({outputs.size(0), 1, -1});
  add_rounded(flat, flat, offsets.view_as(flat), {}, 1, dither);
}

void OffsetUse::add_low_rank(const at::Tensor& factors, int64_t rows,
                             const at::Tensor& outputs) const {
  const auto by_row = factors.narrow(2, part.first_row, part.rows);
  const auto by_column = factors.slice(2, rows);
  const auto& on_inputs = part.rows_are_inputs ? by_row : by_column;
  const auto& mixing = part.rows_are_inputs ? by_column : by_row;
  const int64_t groups = layer.window.groups;
  const auto inner =
      layer.apply_each(layer.kind == Layer::Kind::kLookup ? input : input.to(factors.scalar_type()),
                       groups > 1 ? on_inputs.repeat({1, groups, 1}) : on_inputs);
  if (has_16_bits(outputs) && factors.size(1) == 1 && layer.channels() == -1) {
    const auto target = outputs.view({outputs.size(0), -1, outputs.size(-1)});
    add_rounded(target, target, mixing, inner.reshape({outputs.size(0), -1, 1}), scale, dither);
    return;
  }
  add_through_32_bits(outputs, [&](const at::Tensor& sums) {
    layer.mix_into(sums, inner, mixing, scale / std::sqrt(factors.size(1)));
  });
}

}  // namespace fwdgrad::detail
