// Draws only the part of a layer's Gaussian noise that the batch can see.
//
// Let X (B x n) be the batch with a column of ones, and X = U Q^T, where Q has orthonormal columns.
// Weight noise e (H x n) reaches the loss only through e X^T = Z U^T, and Z = e Q is standard
// normal but only H x B. The rest of e is independent of every slope, so its weighted sum over the
// population is one Gaussian matrix. With Xi standard normal,
//
//     sum d_s e_s   has the same law as   (sum d_s Z_s) Q^T + |d| Xi (I - Q Q^T).
//
// This holds for FG in every layer. For ES it holds at any sigma, but only in the first layer,
// since a later one's inputs differ between members. If the layer's bias is absent or drawn apart,
// X has no column of ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "fwdgrad/noise/simd_reduced_draw.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

/// A closure's step draws densely if the reduced draw would spare fewer normals than this.
inline constexpr int64_t kLeastNormalsSpared = int64_t{1} << 15;

/// Reasons to draw densely that both backends give.
inline constexpr const char* kInputsDiffer = "under ES, the layer's inputs differ between members";
inline constexpr const char* kNotWorthIt = "the noise saved would not repay the factorisation";

class ReducedDraw {
 public:
  enum class Bias : uint8_t {
    /// X ends in a column of ones, so the last column of the noise is the bias's.
    kLastColumn,
    kNone,
  };

  /// Returns why a layer's noise is better drawn densely, or nothing if the noise saved repays the
  /// factorisation. Only shapes decide, so that a seed means the same on every machine.
  static std::string dense_reason(int64_t examples, int64_t inputs, int64_t units,
                                  int64_t population);

  /// Factorises `inputs`, which are X without any column of ones, in float32 or float64. Repeated
  /// and all-zero rows are allowed. Unless `plain`, a CPU uses the SIMD kernels.
  explicit ReducedDraw(const at::Tensor& inputs, Bias bias = Bias::kLastColumn, bool plain = false);

  /// U, which is upper triangular: `[B, B]`.
  [[nodiscard]] const at::Tensor& factor() const { return factor_; }
  /// U^T as the kernels left it, padded. Undefined if they were not used.
  [[nodiscard]] at::Tensor padded_factor() const { return simd_ ? simd_->lower : at::Tensor(); }
  /// Q^T: `[B, n]`.
  [[nodiscard]] const at::Tensor& basis() const { return basis_; }

  /// Given the sum of d_s Z_s and the slopes d, returns the sum of d_s e_s: `[H, n]`.
  /// Xi comes from `key`. `sum` may be only the rows from `first_unit` on.
  [[nodiscard]] at::Tensor lift(const at::Tensor& sum, const at::Tensor& slopes, Key key,
                                int64_t first_unit = 0) const;

 private:
  at::Tensor factor_;
  at::Tensor basis_;
  /// Defined if the kernels are used.
  std::optional<SimdFactors> simd_;
};

}  // namespace fwdgrad::detail
