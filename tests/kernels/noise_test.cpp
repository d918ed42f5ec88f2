#include "fwdgrad/kernels/noise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "support/simd_targets.h"

namespace fwdgrad::testing {
namespace {

using detail::NoiseKind;
using detail::Stream;

std::vector<float> draw(const Stream& stream, size_t size) {
  std::vector<float> values(size);
  detail::fill_noise(stream, values);
  return values;
}

/// Requires the mean of `term(i)` to be within 4.5 standard errors of `mean`: a false alarm in
/// 150,000 checks.
template <typename Term>
void require_mean(size_t count, double mean, double variance, const Term& term) {
  double sum = 0;
  for (size_t i = 0; i < count; ++i) {
    sum += term(i);
  }
  const auto size = static_cast<double>(count);
  REQUIRE_THAT(sum / size, WithinAbs(mean, 4.5 * std::sqrt(variance / size)));
}

}  // namespace

TEST_CASE("Philox4x32-10 gives the known answers published with Random123", "[noise]") {
  using detail::philox, detail::Words;
  REQUIRE(philox(0, {}) == Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  REQUIRE(philox(~uint64_t{0}, {~0U, ~0U, ~0U, ~0U}) ==
          Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  REQUIRE(philox(0x299f31d0a4093822, {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}) ==
          Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST_CASE("Box-Muller's polynomials follow log, sin and cos to the ends of their range",
          "[noise]") {
  const uint32_t radius_word = GENERATE(0U, 2U, 77777U, 0x40000000U, 0xB504F300U, 0xF0000000U, ~0U);
  const double uniform = static_cast<float>((radius_word >> 1) | 1) * 0x1p-31;
  const double radius = std::sqrt(-2 * std::log(uniform));
  for (uint64_t word = 0; word <= ~0U; word += 0x01010101) {
    const double angle = std::numbers::pi * static_cast<int32_t>(word) * 0x1p-32;
    const auto pair = detail::box_muller(radius_word, static_cast<uint32_t>(word));
    // A few roundings in float32.
    REQUIRE_THAT(pair.first,
                 WithinAbs((word % 2 == 0 ? 1 : -1) * radius * std::cos(angle), 5e-7 * radius));
    REQUIRE_THAT(pair.second, WithinAbs(radius * std::sin(angle), 5e-7 * radius));
  }
}

TEST_CASE("Every SIMD target fills a stream as its definition does", "[noise]") {
  const Stream stream{.noise = GENERATE(NoiseKind::kNormal, NoiseKind::kSign),
                      .key = 0x0123456789abcdef,
                      .member = 0xfedcba98,
                      .tensor = 3};
  const size_t size = GENERATE(0, 1, 63, 64, 65, 2047, 2049, 70001);
  std::vector<float> expected(size);
  detail::fill_noise_portably(stream, expected);
  on_each_simd_target([&] {
    std::vector<float> actual(size + 1, 9);
    detail::fill_noise(stream, std::span(actual).first(size));
    REQUIRE(actual.back() == 9);
    // Targets without fused multiply-add round differently.
    REQUIRE(std::equal(expected.begin(), expected.end(), actual.begin(),
                       [](float a, float b) { return std::abs(a - b) < 2e-6; }));
  });
}

TEST_CASE("Normals have the right moments and tails on every SIMD target", "[noise]") {
  on_each_simd_target([] {
    const auto x = draw({.key = 11}, 1 << 23);
    const auto power = [&](int n) { return [&x, n](size_t i) { return std::pow(x[i], n); }; };
    require_mean(x.size(), 0, 1, power(1));
    require_mean(x.size(), 1, 2, power(2));
    require_mean(x.size(), 0, 15, power(3));
    require_mean(x.size(), 3, 96, power(4));
    for (const double bound : {-4.0, -3.0, -1.0, 0.5, 2.0, 3.0, 4.0}) {
      CAPTURE(bound);
      const double tail = std::erfc(bound / std::numbers::sqrt2) / 2;
      require_mean(x.size(), tail, tail * (1 - tail), [&](size_t i) { return x[i] > bound; });
    }
  });
}

TEST_CASE("Values are uncorrelated within a stream and between streams", "[noise]") {
  constexpr size_t kSize = 1 << 20;
  const NoiseKind noise = GENERATE(NoiseKind::kNormal, NoiseKind::kSign);
  const auto x = draw({.noise = noise}, kSize + 4096);
  require_mean(kSize, 0, 1, [&](size_t i) { return x[i]; });
  // 16 apart are the two halves of a Box-Muller pair, or neighbouring bits of a word.
  for (const size_t lag : {1, 16, 32, 64, 512, 2048}) {
    require_mean(kSize, 0, 1, [&](size_t i) { return x[i] * x[i + lag]; });
  }
  for (const Stream other :
       {Stream{.noise = noise, .key = 1}, Stream{.noise = noise, .member = 1},
        Stream{.noise = noise, .key = uint64_t{1} << 63}, Stream{.noise = noise, .tensor = 1}}) {
    const auto y = draw(other, kSize);
    require_mean(kSize, 0, 1, [&](size_t i) { return x[i] * y[i]; });
  }
}

}  // namespace fwdgrad::testing
