// One of a closure's tensors, for a chunk of members.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace fwdgrad::detail {

/// A constant has only `shared`. A dual tensor of FG has both, and a perturbed tensor of ES has
/// only `each`.
struct Stacked {
  /// The value, if all members share it.
  at::Tensor shared{};
  /// `[members, ...]`: their tangents if they share the value, and otherwise their values.
  at::Tensor each{};

  [[nodiscard]] bool defined() const { return shared.defined() || each.defined(); }
  [[nodiscard]] bool is_constant() const { return !each.defined(); }
  [[nodiscard]] bool varies() const { return each.defined() && !shared.defined(); }

  /// The shape that the closure sees.
  [[nodiscard]] at::IntArrayRef sizes() const {
    return varies() ? each.sizes().slice(1) : shared.sizes();
  }
  [[nodiscard]] int64_t dim() const { return std::ssize(sizes()); }
  [[nodiscard]] at::ScalarType dtype() const { return (varies() ? each : shared).scalar_type(); }

  [[nodiscard]] Stacked to(at::ScalarType type) const {
    return {.shared = shared.defined() ? shared.to(type) : shared,
            .each = each.defined() ? each.to(type) : each};
  }

  /// `each`, with dimensions of size 1 after the first, so that it broadcasts as the closure's
  /// tensor would with one of `dims` dimensions.
  [[nodiscard]] at::Tensor aligned(int64_t dims) const {
    at::Tensor result = each;
    while (result.dim() <= dims) {
      result = result.unsqueeze(1);
    }
    return result;
  }
};

}  // namespace fwdgrad::detail
