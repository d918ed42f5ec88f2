// The Box-Muller transform from two random words to two standard normals, in float32.
//
// It uses its own polynomials in place of the platform's log, sin and cos. Every step is then an
// IEEE operation, so CPUs with fused multiply-add and GPUs give the same bits. The coefficients are
// Chebyshev interpolants, lowest power first, each within 1.3e-7 of its function.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "fwdgrad/kernels/philox.h"

namespace fwdgrad::detail {

/// A polynomial with coefficients in the type, so that scalar, SIMD and CUDA code can share it.
template <float... kCoefficients>
struct Polynomial {};

/// -2 ln(1 + t) / t, for 1 + t between sqrt(1/2) and sqrt(2).
using LogPolynomial = Polynomial<-2.0F, 0.99999994F, -0.666683853F, 0.500027061F, -0.399118662F,
                                 0.331559867F, -0.29954803F, 0.285385162F, -0.170666263F>;
/// sin(pi x) / x as a function of x squared, for |x| <= 1/2.
using SinePolynomial =
    Polynomial<std::numbers::pi_v<float>, -5.1677103F, 2.55007744F, -0.598290384F, 0.0776559114F>;
/// cos(pi x) as a function of x squared, for |x| <= 1/2.
using CosinePolynomial =
    Polynomial<0.99999994F, -4.934793F, 4.05841064F, -1.33187294F, 0.219682425F>;

inline constexpr float kMinusTwoLn2 = -1.38629436F;
inline constexpr int kMantissaBits = 23;
inline constexpr int32_t kMantissaMask = (1 << kMantissaBits) - 1;
inline constexpr int32_t kSqrtHalfBits = 0x3F3504F3;
/// Subtracted from the bits of a float, it divides by 2^31 and centres the mantissa on 1.
inline constexpr int32_t kLogOffset = kSqrtHalfBits + (31 << kMantissaBits);

template <float kFirst, float... kRest>
FWDGRAD_HOST_DEVICE float evaluate(Polynomial<kFirst, kRest...> /*polynomial*/, float x) {
  if constexpr (sizeof...(kRest) == 0) {
    return kFirst;
  } else {
    return std::fma(evaluate(Polynomial<kRest...>{}, x), x, kFirst);
  }
}

/// std::bit_cast, which CUDA device code lacks.
template <typename To, typename From>
FWDGRAD_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

struct NormalPair {
  float first;
  float second;
};

/// The uniform behind the radius is at least 2^-31, so no value exceeds 6.56 in size.
FWDGRAD_HOST_DEVICE inline NormalPair box_muller(uint32_t radius_word, uint32_t angle_word) {
  const int32_t bits = same_bits<int32_t>(static_cast<float>((radius_word >> 1) | 1)) - kLogOffset;
  const float t = same_bits<float>((bits & kMantissaMask) + kSqrtHalfBits) - 1;
  const float radius = std::sqrt(std::fma(static_cast<float>(bits >> kMantissaBits), kMinusTwoLn2,
                                          t * evaluate(LogPolynomial{}, t)));

  // The angle covers half a turn, and the word's lowest bit picks the half.
  const float x = static_cast<float>(static_cast<int32_t>(angle_word)) * 0x1p-32F;
  const float cosine = radius * evaluate(CosinePolynomial{}, x * x);
  return {.first = (angle_word & 1) != 0 ? -cosine : cosine,
          .second = radius * (x * evaluate(SinePolynomial{}, x * x))};
}

}  // namespace fwdgrad::detail
