// Takes the tensors of a batched pass apart into plain ones, and puts them together again.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>
#include <optional>

#include "fwdgrad/layers/stacked.h"
#include "fwdgrad/operators/unwrapped.h"

namespace fwdgrad::detail {

/// While one exists, its thread's operators work on plain tensors, outside the batched pass.
struct PlainOperators {
  c10::impl::ExcludeDispatchKeyGuard keys{kTransformKeys};
};

/// Describes a batched pass. By default it is that of a single member of ES, whose tensors are
/// plain ones.
struct Stacking {
  int64_t members = 1;
  /// Whether the members are tangents.
  bool dual = false;
  /// The level of the pass's vmap, or 0 if it has none. Its jvp has the next.
  int64_t level = 0;

  /// Whether the pass's transforms are the only ones, so that the closure is inside none of its
  /// own.
  [[nodiscard]] bool is_current() const;
  /// Whether an operator that is called now may be answered on plain tensors. Besides that, it must
  /// record no backward graph, and pass tangents on if there are any.
  [[nodiscard]] bool may_answer() const;

  /// Returns nothing if `tensor` is not an ordinary dense one of this pass.
  [[nodiscard]] std::optional<Stacked> open(const at::Tensor& tensor) const;
  /// The result may be written to, so `parts` must have memory of their own.
  [[nodiscard]] at::Tensor close(const Stacked& parts) const;

  /// Returns room for a tensor of `sizes` for each member, with the dtype and device of `like`.
  [[nodiscard]] at::Tensor empty_for(const at::Tensor& like, at::IntArrayRef sizes) const;
  /// Returns a copy of `values` for each member, broadcast to `sizes`. If they already have a
  /// dimension for the members, it must be aligned.
  [[nodiscard]] at::Tensor repeated(const at::Tensor& values, at::IntArrayRef sizes) const {
    return empty_for(values, sizes).copy_(values);
  }
};

}  // namespace fwdgrad::detail
