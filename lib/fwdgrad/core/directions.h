// Forward gradients and evolution strategies see the gradient g only through its slopes E g along
// S directions, the rows of a matrix E. Both return a weighted sum of those rows (Eqs. 2 and 10).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/core/layout.h"

namespace fwdgrad {

namespace detail {
struct Chunk;
struct Members;
}  // namespace detail

/// One step's S directions in D dimensions, as a linear map that need not be stored.
///
/// Immutable: every call sees the same E. Its columns are the trainable parameters, each flattened,
/// in order. With independent problems, each has an E of its own, and their dimensions come last in
/// what is written `...` below.
class Directions {
 public:
  virtual ~Directions() = default;

  [[nodiscard]] int64_t population() const { return population_; }
  [[nodiscard]] int64_t dimension() const { return layout_.dimension(); }
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// Returns rows `first` to `first + count` of E, as a tensor for each parameter: `count`
  /// stacked tensors of that parameter's shape, dtype and device.
  [[nodiscard]] std::vector<at::Tensor> members(int64_t first, int64_t count) const;

  /// Returns all of E: `[..., S, D]`.
  [[nodiscard]] at::Tensor dense() const;

  /// Returns E v, the slopes that a gradient of `v` would give: `[..., D]` to `[..., S]`.
  [[nodiscard]] at::Tensor project(const at::Tensor& v) const;

  /// Returns E^T c, the directions summed with `coefficients` c: `[..., S]` to `[..., D]`.
  /// Seeded noise is regenerated block by block, so memory does not grow with S times D.
  [[nodiscard]] at::Tensor combine(const at::Tensor& coefficients) const;

  /// Turns E^T c, as a tensor for each parameter, into the estimate. Directions whose covariance is
  /// not the identity can correct for that here, by a linear map. A rule that projects or needs the
  /// curvature allows for the directions' lengths itself, and this is then not called.
  [[nodiscard]] virtual std::vector<at::Tensor> rescale(std::vector<at::Tensor> sums) const {
    return sums;
  }

  /// Internal: returns the perturbations of some members. With `lazily`, noise that can be drawn in
  /// parts is drawn only when a part is used.
  [[nodiscard]] virtual detail::Chunk chunk(detail::Members range, bool lazily) const;
  /// Internal: if the chunks hold low-rank noise as factors, the layout of those. Otherwise null.
  [[nodiscard]] virtual const Layout* factor_layout() const { return nullptr; }

 protected:
  Directions(Layout layout, int64_t population)
      : layout_(std::move(layout)), population_(population) {}
  /// In the same dimensions as `other`.
  Directions(const Directions& other, int64_t population) : Directions(other.layout_, population) {}

  /// Does the work of `members` for a valid range, in any floating dtype. It must return new
  /// tensors, and a member's values must not depend on the range that it is drawn in.
  [[nodiscard]] virtual std::vector<at::Tensor> draw(int64_t first, int64_t count) const = 0;

 private:
  /// The rows of E from `first` on, but no more than `count`: `[..., rows, D]`.
  [[nodiscard]] at::Tensor rows(int64_t first, int64_t count) const;

  Layout layout_;
  int64_t population_;
};

}  // namespace fwdgrad
