// How a list of parameters lines up as one vector of D values.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace fwdgrad {

/// The shapes and dtypes of some tensors on one device.
struct Layout {
  struct Entry {
    std::vector<int64_t> shape;
    at::ScalarType dtype = at::kFloat;

    [[nodiscard]] int64_t size() const;
    /// The shape with a leading dimension of `count` added.
    [[nodiscard]] std::vector<int64_t> stacked(int64_t count) const;

    bool operator==(const Entry&) const = default;
  };

  std::vector<Entry> entries;
  /// The leading dimensions, shared by all entries, that index independent problems.
  std::vector<int64_t> problems{};
  at::Device device = at::kCPU;

  /// Throws unless all `tensors` agree in their first `problem_dims` dimensions.
  static Layout of(at::TensorList tensors, int64_t problem_dims = 0);

  [[nodiscard]] int64_t problem_dims() const { return std::ssize(problems); }
  /// D, the size of one problem.
  [[nodiscard]] int64_t dimension() const;
  /// Where arithmetic across entries is done: float64 if any entry is, else float32.
  [[nodiscard]] at::ScalarType working_dtype() const;
  /// `[problems..., D]`, the shape of all entries as one vector for each problem.
  [[nodiscard]] std::vector<int64_t> flat_shape() const;

  /// From a tensor for each entry, a new `[problems..., D]` in the working dtype.
  [[nodiscard]] at::Tensor join(at::TensorList tensors) const;
  /// From `[any..., problems..., D]`, a contiguous `[any..., shape...]` for each entry.
  [[nodiscard]] std::vector<at::Tensor> split(const at::Tensor& flat) const;
  /// Gives each tensor its entry's dtype.
  [[nodiscard]] std::vector<at::Tensor> cast(std::vector<at::Tensor> tensors) const;

  bool operator==(const Layout&) const = default;
};

namespace detail {

/// What limits the members held at once, as in `EstimatorOptions`.
struct Chunking {
  int64_t size = 0;
  int64_t memory_budget = 0;

  /// Returns the budget in bytes, or the default for `device` if it is 0.
  [[nodiscard]] int64_t budget(at::Device device) const;
  /// How many members to hold at once, if a plain pass holds `activation_bytes` at its peak.
  [[nodiscard]] int64_t members(const Layout& layout, int64_t activation_bytes = 0) const;
  /// The same where every pass is costly to start, so that chunks are as large as memory allows.
  [[nodiscard]] int64_t most(const Layout& layout, int64_t activation_bytes) const;
};

/// The bytes of one member's noise.
int64_t member_bytes(const Layout& layout);

/// Throws, in the name of `source`, unless there is a floating-point tensor for each entry, on the
/// layout's device, whose shape is `leading` followed by the entry's.
void check_fit(const char* source, at::TensorList tensors, const Layout& layout,
               at::IntArrayRef leading = {});

/// Drops undefined tensors, and repeats. Modules list a shared tensor once for each use.
std::vector<at::Tensor> distinct(at::TensorList tensors);

/// Shapes `values`, one for each problem, to broadcast over the leading dimensions of `tensor`.
at::Tensor per_problem(const at::Tensor& values, const at::Tensor& tensor);

/// Makes one dimension of all those past the first `kept`, even if there are none.
at::Tensor flatten_past(const at::Tensor& tensor, int64_t kept);

/// Flattens each tensor, and joins them along their last dimension. A single tensor is not copied.
at::Tensor flatten_and_join(at::TensorList tensors, int64_t kept = 0);

}  // namespace detail
}  // namespace fwdgrad
