// The streams of stream.h in SIMD. Highway compiles this file once for each instruction set and
// picks one when the program runs.
#include <algorithm>
#include <array>

#include "fwdgrad/kernels/noise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/noise_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kGroupCounters>;
using Ints = hn::RebindToSigned<Floats>;
using Uints = hn::RebindToUnsigned<Floats>;

constexpr int64_t kGroupWords = 4 * kGroupCounters;
/// Groups made at a time: few enough that their words stay in the first-level cache.
constexpr int64_t kBatchGroups = 32;

/// One Philox round. Each word sits in the low half of a 64-bit lane, where a product has room.
/// The high halves hold junk, which no multiplication reads.
HWY_INLINE void philox_round(hn::Vec<Uints> key0, hn::Vec<Uints> key1, hn::Vec<Uints>& w0,
                             hn::Vec<Uints>& w1, hn::Vec<Uints>& w2, hn::Vec<Uints>& w3) {
  const Uints du;
  const auto product0 = hn::BitCast(du, hn::MulEven(w0, hn::Set(du, kPhiloxMultiplier0)));
  const auto product1 = hn::BitCast(du, hn::MulEven(w2, hn::Set(du, kPhiloxMultiplier1)));
  w0 = hn::Xor3(hn::Reverse2(du, product1), w1, key0);
  w1 = product1;
  w2 = hn::Xor3(hn::Reverse2(du, product0), w3, key1);
  w3 = product0;
}

/// Writes the Philox output of `groups` groups, each as four rows of words.
void fill_words(const Stream& stream, int64_t first_group, int64_t groups, uint32_t* out) {
  const Uints du;
  const auto lanes = static_cast<int64_t>(hn::Lanes(du));
  std::array<uint32_t, kPhiloxRounds> keys0{};
  std::array<uint32_t, kPhiloxRounds> keys1{};
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    keys0[round] = low_word(stream.key) + (round * kPhiloxKeyStep0);
    keys1[round] = high_word(stream.key) + (round * kPhiloxKeyStep1);
  }

  for (int64_t i = 0; i < groups * kGroupCounters; i += lanes) {
    // Even and odd counters go through the rounds side by side, which hides the multiplier's delay.
    const int64_t counter = ((stream.first_group + first_group) * kGroupCounters) + i;
    auto even0 = hn::Add(hn::Iota(du, 0), hn::Set(du, low_word(counter)));
    auto even1 = hn::Set(du, high_word(counter));
    auto even2 = hn::Set(du, stream.member);
    auto even3 = hn::Set(du, stream.tensor);
    auto odd0 = hn::Reverse2(du, even0);
    auto odd1 = even1;
    auto odd2 = even2;
    auto odd3 = even3;
    HWY_UNROLL(10)
    for (int round = 0; round < kPhiloxRounds; ++round) {
      const auto key0 = hn::Set(du, keys0[round]);
      const auto key1 = hn::Set(du, keys1[round]);
      philox_round(key0, key1, even0, even1, even2, even3);
      philox_round(key0, key1, odd0, odd1, odd2, odd3);
    }
    uint32_t* row = out + (i / kGroupCounters * kGroupWords) + (i % kGroupCounters);
    hn::StoreU(hn::InterleaveEven(du, even0, odd0), du, row);
    hn::StoreU(hn::InterleaveEven(du, even1, odd1), du, row + kGroupCounters);
    hn::StoreU(hn::InterleaveEven(du, even2, odd2), du, row + (2 * kGroupCounters));
    hn::StoreU(hn::InterleaveEven(du, even3, odd3), du, row + (3 * kGroupCounters));
  }
}

template <float kFirst, float... kRest>
HWY_INLINE hn::Vec<Floats> evaluate(Polynomial<kFirst, kRest...> /*polynomial*/,
                                    hn::Vec<Floats> x) {
  if constexpr (sizeof...(kRest) == 0) {
    return hn::Set(Floats{}, kFirst);
  } else {
    return hn::MulAdd(evaluate(Polynomial<kRest...>{}, x), x, hn::Set(Floats{}, kFirst));
  }
}

HWY_INLINE hn::Vec<Floats> radius_from(hn::Vec<Uints> word) {
  const Floats df;
  const Ints di;
  const auto odd = hn::Or(hn::BitCast(di, hn::ShiftRight<1>(word)), hn::Set(di, 1));
  const auto bits = hn::Sub(hn::BitCast(di, hn::ConvertTo(df, odd)), hn::Set(di, kLogOffset));
  const auto mantissa =
      hn::Add(hn::And(bits, hn::Set(di, kMantissaMask)), hn::Set(di, kSqrtHalfBits));
  const auto t = hn::Sub(hn::BitCast(df, mantissa), hn::Set(df, 1));
  return hn::Sqrt(hn::MulAdd(hn::ConvertTo(df, hn::ShiftRight<kMantissaBits>(bits)),
                             hn::Set(df, kMinusTwoLn2), hn::Mul(t, evaluate(LogPolynomial{}, t))));
}

/// box_muller() on each pair of rows.
void words_to_normals(const uint32_t* words, int64_t groups, float* out) {
  const Floats df;
  const Uints du;
  const auto lanes = static_cast<int64_t>(hn::Lanes(df));
  for (int64_t row = 0; row < groups * kGroupWords; row += 2 * kGroupCounters) {
    for (int64_t i = row; i < row + kGroupCounters; i += lanes) {
      const auto radius = radius_from(hn::LoadU(du, words + i));
      const auto angle = hn::LoadU(du, words + i + kGroupCounters);
      const auto x = hn::Mul(hn::ConvertTo(df, hn::BitCast(Ints{}, angle)), hn::Set(df, 0x1p-32F));
      const auto square = hn::Mul(x, x);
      const auto cosine = hn::Mul(radius, evaluate(CosinePolynomial{}, square));
      hn::StoreU(hn::Xor(cosine, hn::BitCast(df, hn::ShiftLeft<31>(angle))), df, out + i);
      hn::StoreU(hn::Mul(radius, hn::Mul(x, evaluate(SinePolynomial{}, square))), df,
                 out + i + kGroupCounters);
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
  const auto convert = stream.noise == Noise::kNormal ? words_to_normals : words_to_signs;
  const int64_t group_size = values_per_group(stream.noise);
  const int64_t whole_groups = std::ssize(out) / group_size;
  HWY_ALIGN std::array<uint32_t, kBatchGroups * kGroupWords> words;
  for (int64_t group = 0; group < whole_groups; group += kBatchGroups) {
    const int64_t groups = std::min(kBatchGroups, whole_groups - group);
    fill_words(stream, group, groups, words.data());
    convert(words.data(), groups, out.data() + (group * group_size));
  }

  if (const auto rest = out.subspan(whole_groups * group_size); !rest.empty()) {
    HWY_ALIGN std::array<float, values_per_group(Noise::kSign)> last;
    fill_words(stream, whole_groups, 1, words.data());
    convert(words.data(), 1, last.data());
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
