// The streams of stream.h in SIMD. Highway compiles this file once for each instruction set and
// picks one when the program runs.
#include <algorithm>
#include <array>

#include "fwdgrad/kernels/noise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/noise_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

#include "fwdgrad/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

using Floats = hn::CappedTag<float, kGroupCounters>;
using Ints = hn::RebindToSigned<Floats>;
using Uints = hn::RebindToUnsigned<Floats>;

constexpr int64_t kGroupWords = 4 * kGroupCounters;
/// Groups made at a time: few enough that their words stay in the first-level cache.
constexpr int64_t kBatchGroups = 32;

constexpr auto kWidth = static_cast<int64_t>(hn::MaxLanes(Floats{}));
/// Both steps are long chains of dependent instructions, so several vectors take them side by side.
constexpr int kCounterVectors = 2;
constexpr int kPairVectors = 4;

/// Half a vector of Philox counters. Each word sits in the low half of a 64-bit lane, where a
/// product has room. The high halves hold junk, which no multiplication reads.
struct Counters {
  hn::Vec<Uints> w0;
  hn::Vec<Uints> w1;
  hn::Vec<Uints> w2;
  hn::Vec<Uints> w3;
};

HWY_INLINE void philox_round(hn::Vec<Uints> key0, hn::Vec<Uints> key1, Counters& c) {
  const Uints du;
  const auto product0 = hn::BitCast(du, hn::MulEven(c.w0, hn::Set(du, kPhiloxMultiplier0)));
  const auto product1 = hn::BitCast(du, hn::MulEven(c.w2, hn::Set(du, kPhiloxMultiplier1)));
  c = {.w0 = hn::Xor3(hn::Reverse2(du, product1), c.w1, key0),
       .w1 = product1,
       .w2 = hn::Xor3(hn::Reverse2(du, product0), c.w3, key1),
       .w3 = product0};
}

/// Writes the Philox output of `groups` groups, each as four rows of words.
void fill_words(const Stream& stream, int64_t first_group, int64_t groups, uint32_t* out) {
  const Uints du;
  std::array<hn::Vec<Uints>, kPhiloxRounds> keys0;
  std::array<hn::Vec<Uints>, kPhiloxRounds> keys1;
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    keys0[round] = hn::Set(du, low_word(stream.key) + (round * kPhiloxKeyStep0));
    keys1[round] = hn::Set(du, high_word(stream.key) + (round * kPhiloxKeyStep1));
  }
  const auto member = hn::Set(du, stream.member);
  const auto tensor = hn::Set(du, stream.tensor);
  const int64_t first = (stream.first_group + first_group) * kGroupCounters;

  for (int64_t i = 0; i < groups * kGroupCounters; i += kCounterVectors * kWidth) {
    std::array<Counters, kCounterVectors> even;
    std::array<Counters, kCounterVectors> odd;
    HWY_UNROLL(4)
    for (int v = 0; v < kCounterVectors; ++v) {
      const int64_t counter = first + i + (v * kWidth);
      const auto low = hn::Add(hn::Iota(du, 0), hn::Set(du, low_word(counter)));
      even[v] = {.w0 = low, .w1 = hn::Set(du, high_word(counter)), .w2 = member, .w3 = tensor};
      odd[v] = {.w0 = hn::Reverse2(du, low), .w1 = even[v].w1, .w2 = member, .w3 = tensor};
    }
    HWY_UNROLL(10)
    for (int round = 0; round < kPhiloxRounds; ++round) {
      HWY_UNROLL(4)
      for (int v = 0; v < kCounterVectors; ++v) {
        philox_round(keys0[round], keys1[round], even[v]);
        philox_round(keys0[round], keys1[round], odd[v]);
      }
    }
    HWY_UNROLL(4)
    for (int v = 0; v < kCounterVectors; ++v) {
      const uint64_t at = i + (v * kWidth);
      uint32_t* row = out + (at / kGroupCounters * kGroupWords) + (at % kGroupCounters);
      hn::StoreU(interleave_even(even[v].w0, odd[v].w0), du, row);
      hn::StoreU(interleave_even(even[v].w1, odd[v].w1), du, row + kGroupCounters);
      hn::StoreU(interleave_even(even[v].w2, odd[v].w2), du, row + (2 * kGroupCounters));
      hn::StoreU(interleave_even(even[v].w3, odd[v].w3), du, row + (3 * kGroupCounters));
    }
  }
}

using Several = std::array<hn::Vec<Floats>, kPairVectors>;

template <float kFirst, float... kRest>
HWY_INLINE Several evaluate(Polynomial<kFirst, kRest...> /*polynomial*/, const Several& x) {
  const auto first = hn::Set(Floats{}, kFirst);
  Several y;
  if constexpr (sizeof...(kRest) > 0) {
    y = evaluate(Polynomial<kRest...>{}, x);
  }
  HWY_UNROLL(4)
  for (int v = 0; v < kPairVectors; ++v) {
    y[v] = sizeof...(kRest) > 0 ? hn::MulAdd(y[v], x[v], first) : first;
  }
  return y;
}

/// Where the v-th vector of a run of pairs of rows has its first words. The second follow a row on.
constexpr int64_t pair_offset(int64_t v) {
  return (v * kWidth / kGroupCounters * 2 * kGroupCounters) + (v * kWidth % kGroupCounters);
}

HWY_INLINE Several radii_from(const uint32_t* words) {
  const Floats df;
  const Ints di;
  Several exponent;
  Several t;
  HWY_UNROLL(4)
  for (int v = 0; v < kPairVectors; ++v) {
    const auto half = hn::ShiftRight<1>(hn::LoadU(Uints{}, words + pair_offset(v)));
    const auto odd = hn::ConvertTo(df, hn::Or(hn::BitCast(di, half), hn::Set(di, 1)));
    const auto bits = hn::Sub(hn::BitCast(di, odd), hn::Set(di, kLogOffset));
    const auto mantissa =
        hn::Add(hn::And(bits, hn::Set(di, kMantissaMask)), hn::Set(di, kSqrtHalfBits));
    t[v] = hn::Sub(hn::BitCast(df, mantissa), hn::Set(df, 1));
    exponent[v] = hn::ConvertTo(df, hn::ShiftRight<kMantissaBits>(bits));
  }
  Several radii = evaluate(LogPolynomial{}, t);
  HWY_UNROLL(4)
  for (int v = 0; v < kPairVectors; ++v) {
    radii[v] =
        hn::Sqrt(hn::MulAdd(exponent[v], hn::Set(df, kMinusTwoLn2), hn::Mul(t[v], radii[v])));
  }
  return radii;
}

/// box_muller() on each pair of rows.
void words_to_normals(const uint32_t* words, int64_t groups, float* out) {
  const Floats df;
  for (int64_t i = 0; i < groups * kGroupWords; i += pair_offset(kPairVectors)) {
    const Several radii = radii_from(words + i);
    const auto angle = [&](int v) HWY_ATTR {
      return hn::LoadU(Uints{}, words + i + pair_offset(v) + kGroupCounters);
    };
    Several x;
    Several squares;
    HWY_UNROLL(4)
    for (int v = 0; v < kPairVectors; ++v) {
      x[v] = hn::Mul(hn::ConvertTo(df, hn::BitCast(Ints{}, angle(v))), hn::Set(df, 0x1p-32F));
      squares[v] = hn::Mul(x[v], x[v]);
    }
    const Several cosines = evaluate(CosinePolynomial{}, squares);
    const Several sines = evaluate(SinePolynomial{}, squares);
    HWY_UNROLL(4)
    for (int v = 0; v < kPairVectors; ++v) {
      const auto sign = hn::BitCast(df, hn::ShiftLeft<31>(angle(v)));
      float* first = out + i + pair_offset(v);
      hn::StoreU(hn::Xor(hn::Mul(radii[v], cosines[v]), sign), df, first);
      hn::StoreU(hn::Mul(radii[v], hn::Mul(x[v], sines[v])), df, first + kGroupCounters);
    }
  }
}

/// Each row of words becomes 32 rows of signs, highest bit first.
void words_to_signs(const uint32_t* words, int64_t groups, float* out) {
  const Floats df;
  const auto lanes = static_cast<int64_t>(hn::Lanes(df));
  for (int64_t row = 0; row < groups * kGroupWords; row += kGroupCounters) {
    for (int64_t lane = 0; lane < kGroupCounters; lane += lanes) {
      auto bits = hn::LoadU(Uints{}, words + row + lane);
      for (int64_t bit = 0; bit < 32; ++bit) {
        hn::StoreU(hn::CopySignToAbs(hn::Set(df, 1), hn::BitCast(df, bits)), df,
                   out + (32 * row) + (bit * kGroupCounters) + lane);
        bits = hn::ShiftLeft<1>(bits);
      }
    }
  }
}

void fill(const Stream& stream, std::span<float> out) {
  const auto convert = stream.noise == NoiseKind::kNormal ? words_to_normals : words_to_signs;
  const int64_t group_size = values_per_group(stream.noise);
  const int64_t whole = std::ssize(out) / (kGroupsAtOnce * group_size) * kGroupsAtOnce;
  HWY_ALIGN std::array<uint32_t, kBatchGroups * kGroupWords> words;
  for (int64_t group = 0; group < whole; group += kBatchGroups) {
    const int64_t groups = std::min(kBatchGroups, whole - group);
    fill_words(stream, group, groups, words.data());
    convert(words.data(), groups, out.data() + (group * group_size));
  }

  if (const auto rest = out.subspan(whole * group_size); !rest.empty()) {
    HWY_ALIGN std::array<float, kGroupsAtOnce * values_per_group(NoiseKind::kSign)> last;
    fill_words(stream, whole, kGroupsAtOnce, words.data());
    convert(words.data(), kGroupsAtOnce, last.data());
    std::copy_n(last.begin(), rest.size(), rest.begin());
  }
}

}  // namespace
}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fwdgrad::detail {

HWY_EXPORT(fill);

void fill_noise(const Stream& stream, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(fill)(stream, out);
}

}  // namespace fwdgrad::detail
#endif
