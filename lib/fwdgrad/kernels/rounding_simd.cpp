// The CPU's loop of rounding.h. Highway compiles this file once for each instruction set.
#include "fwdgrad/kernels/rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/rounding_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

void round_bfloat16(const RoundedRow<UpperHalf, float>& row, int64_t column, int64_t end) {
  round_columns(row, column, end);
}

}  // namespace
}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fwdgrad::detail {

HWY_EXPORT(round_bfloat16);

void round_columns_with_simd(const RoundedRow<UpperHalf, float>& row, int64_t column, int64_t end) {
  HWY_DYNAMIC_DISPATCH(round_bfloat16)(row, column, end);
}

}  // namespace fwdgrad::detail
#endif
