// A 16-bit weight has only 8 or 11 significant bits, so rounding to the nearest value undoes most
// perturbations and updates. Rounding up or down at random keeps their mean (Gupta et al. 2015,
// arXiv:1502.02551).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

/// The distance from 1 to the next value of a floating-point dtype.
double epsilon_of(at::ScalarType dtype);

inline bool has_16_bits(const at::Tensor& tensor) { return tensor.element_size() == 2; }

/// Decides which way values round. The choice depends only on the key, the number of the member and
/// the value's place in its tensor, and so not on chunks or blocks.
struct Dither {
  Key key;
  int64_t first_member = 0;
  int64_t first_value = 0;
};

/// Sets `out`, `[members, rows, columns]` in 16 bits, to `base + scale * row_factors * change`, in
/// one pass. The mean over keys is the exact sum. The operands are broadcast, and `row_factors` has
/// one column or is undefined.
void add_rounded(const at::Tensor& out, const at::Tensor& base, const at::Tensor& change,
                 const at::Tensor& row_factors, double scale, const Dither& dither);

/// Returns `weights` plus `scale` times each of `changes`, `[members, ...]`, in the weights' dtype.
/// If that has 16 bits, the mean over keys is the exact sum.
at::Tensor add_without_bias(const at::Tensor& weights, const at::Tensor& changes, double scale,
                            const Dither& dither);

/// The same for one member and some rows. `change` is for the
/// rows of `weights` from number `first` on. The sums go to those of `result`, which may be the
/// same.
void add_to_rows(const at::Tensor& result, const at::Tensor& weights, int64_t first,
                 const at::Tensor& change, double scale, Dither dither);

}  // namespace fwdgrad::detail
