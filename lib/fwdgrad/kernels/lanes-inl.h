// The vectors that the kernels use, and all that depends on Highway's version. Highway includes
// this once for each instruction set.
#if defined(FWDGRAD_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FWDGRAD_LANES_INL_H
#undef FWDGRAD_LANES_INL_H
#else
#define FWDGRAD_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "fwdgrad/kernels/product.h"

/// Releases before 1.2, such as Debian 12's, lack some operations and the dispatch of templates.
#define FWDGRAD_OLD_HIGHWAY (HWY_MAJOR == 1 && HWY_MINOR < 2)

#if FWDGRAD_OLD_HIGHWAY
// A table's first place stands for a target that is not yet chosen.
#define HWY_EXPORT_T(TABLE, FUNCTION)                                   \
  static constexpr decltype(&HWY_STATIC_DISPATCH(FUNCTION)) TABLE[] = { \
      nullptr, HWY_CHOOSE_TARGET_LIST(FUNCTION), HWY_CHOOSE_FALLBACK(FUNCTION)}
#define HWY_DYNAMIC_DISPATCH_T(TABLE) (TABLE)[HWY_STATIC_DISPATCH(chosen_place)()]
#endif

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename T>
using Tag = hn::CappedTag<T, kMaxLanes>;

template <typename T>
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Tag<T>{}));

/// AVX-512 and Arm have 32 vector registers, and AVX2 has 16.
constexpr bool kFewRegisters = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3;

#if FWDGRAD_OLD_HIGHWAY
/// The place of this CPU's target in a table of functions.
inline size_t chosen_place() {
  hwy::ChosenTarget& chosen = hwy::GetChosenTarget();
  if (!chosen.IsInitialized()) {
    chosen.Update(hwy::SupportedTargets());
  }
  return chosen.GetIndex();
}
#endif

/// The first `count` lanes, with zeros in the others.
template <typename D>
HWY_INLINE hn::Vec<D> load_first(D d, const hn::TFromD<D>* from, size_t count) {
#if FWDGRAD_OLD_HIGHWAY
  std::array<hn::TFromD<D>, hn::MaxLanes(D{})> lanes{};
  hn::SafeCopyN(count, d, from, lanes.data());
  return hn::LoadU(d, lanes.data());
#else
  return hn::LoadN(d, from, count);
#endif
}

template <typename D>
HWY_INLINE void store_first(hn::Vec<D> values, D d, hn::TFromD<D>* to, size_t count) {
#if FWDGRAD_OLD_HIGHWAY
  std::array<hn::TFromD<D>, hn::MaxLanes(D{})> lanes;
  hn::StoreU(values, d, lanes.data());
  hn::SafeCopyN(count, d, lanes.data(), to);
#else
  hn::StoreN(values, d, to, count);
#endif
}

/// The even lanes of `first` and of `second`, in turn.
template <typename V>
HWY_INLINE V interleave_even(V first, V second) {
#if FWDGRAD_OLD_HIGHWAY
  return hn::OddEven(hn::DupEven(second), first);
#else
  return hn::InterleaveEven(hn::DFromV<V>{}, first, second);
#endif
}

/// The sum of the lanes, in a fixed order. Highway's own order differs between its releases.
template <typename D>
HWY_INLINE hn::TFromD<D> sum_lanes(D d, hn::Vec<D> values) {
  constexpr size_t kBytes = hn::MaxLanes(D{}) * sizeof(hn::TFromD<D>);
  if constexpr (kBytes >= 32) {
    values = hn::Add(values, hn::SwapAdjacentBlocks(values));
  }
  if constexpr (kBytes == 64) {
    values = hn::Add(values, hn::ReverseBlocks(d, values));
  }
  if constexpr (sizeof(hn::TFromD<D>) == 4) {
    values = hn::Add(values, hn::Reverse4(d, values));
  }
  return hn::GetLane(hn::Add(values, hn::Reverse2(d, values)));
}

}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
