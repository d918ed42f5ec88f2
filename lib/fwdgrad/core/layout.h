// How a list of parameters lines up as one vector of D values.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace fwdgrad::detail {

/// The shapes and dtypes of some tensors on one device.
struct Layout {
  struct Entry {
    std::vector<int64_t> shape;
    at::ScalarType dtype = at::kFloat;

    [[nodiscard]] int64_t size() const;
    /// The shape with a leading dimension of `count` added.
    [[nodiscard]] std::vector<int64_t> stacked(int64_t count) const;
  };

  std::vector<Entry> entries;
  at::Device device = at::kCPU;

  static Layout of(at::TensorList tensors);

  [[nodiscard]] int64_t dimension() const;
  /// Where arithmetic across entries is done: float64 if any entry is, else float32.
  [[nodiscard]] at::ScalarType working_dtype() const;
  /// How many members to hold at once so that their noise stays within a fixed budget.
  [[nodiscard]] int64_t members_per_chunk() const;
};

/// Joins tensors, each flattened past its first `kept` dimensions, along their last dimension.
at::Tensor flatten_and_join(at::TensorList tensors, int64_t kept = 0);

}  // namespace fwdgrad::detail
