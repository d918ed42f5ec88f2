// A tensor that need never exist whole, such as the gradient of a large weight matrix.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

namespace fwdgrad::detail {

/// Returns how many values to work on at once. A CPU is fastest with `on_cpu`, which suits its
/// cache. Any other device is fastest with few launches, and is limited only by its memory.
inline int64_t block_values_on(at::Device device, int64_t on_cpu) {
  return device.is_cpu() ? on_cpu : int64_t{1} << 25;
}

/// Forms a tensor some rows at a time. The rows are the first dimension, and a scalar has one.
struct LazyTensor {
  /// Adds `count` rows from number `first` on to `sum`, `[count, columns]`, and returns the sum. If
  /// `sum` is undefined, it returns the rows, which the caller may change.
  using AddRows = std::function<at::Tensor(const at::Tensor& sum, int64_t first, int64_t count)>;

  c10::DimVector shape{};
  /// About how many values to form at once.
  int64_t block_values = std::numeric_limits<int64_t>::max();
  AddRows add_rows{};
  /// A tensor that is already whole is held here, in place of `add_rows`.
  at::Tensor held{};

  static std::vector<LazyTensor> of(at::TensorList tensors) {
    std::vector<LazyTensor> wrapped;
    for (const auto& tensor : tensors) {
      wrapped.push_back({.shape = c10::DimVector(tensor.sizes()), .held = tensor});
    }
    return wrapped;
  }

  [[nodiscard]] int64_t rows() const { return shape.empty() ? 1 : shape.front(); }
  [[nodiscard]] int64_t columns() const {
    return shape.empty() ? 1 : c10::multiply_integers(at::IntArrayRef(shape).slice(1));
  }
  [[nodiscard]] int64_t block_rows() const {
    return std::clamp<int64_t>(block_values / columns(), 1, rows());
  }

  /// Returns the block of rows that starts at number `first`, with the tensor's other dimensions.
  [[nodiscard]] at::Tensor block(int64_t first) const {
    if (block_rows() == rows()) {
      return whole();
    }
    auto sizes = shape;
    sizes[0] = std::min(block_rows(), rows() - first);
    return add_rows({}, first, sizes[0]).reshape(sizes);
  }

  /// Returns the whole tensor. If a contiguous `sum` is given, the tensor is added to it in place.
  [[nodiscard]] at::Tensor whole(const at::Tensor& sum = {}) const {
    if (held.defined()) {
      return sum.defined() ? sum.add_(held) : held;
    }
    return add_rows(sum.defined() ? sum.view({rows(), columns()}) : sum, 0, rows()).reshape(shape);
  }
};

inline std::vector<at::Tensor> whole_tensors(const std::vector<LazyTensor>& lazy) {
  std::vector<at::Tensor> tensors(lazy.size());
  std::ranges::transform(lazy, tensors.begin(),
                         [](const LazyTensor& each) { return each.whole(); });
  return tensors;
}

}  // namespace fwdgrad::detail
