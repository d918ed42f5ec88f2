#include "fwdgrad/theory/theory.h"
#include "support/catch.h"

namespace fwdgrad::testing {

TEST_CASE("The diagonal quadratic has its reference loss and rate", "[theory]") {
  const auto [distribution, loss, rate] = GENERATE(table<Distribution, double, double>(
      {{Distribution::kGaussian, 0.0524794408793, 0.960827964399},
       {Distribution::kRademacher, 0.0489074919760, 0.960425236274}}));
  const theory::Diagonal model(
      {.eigenvalues = {1, 0.5, 0.25, 0.1}, .distribution = distribution, .population = 2});
  const std::vector<double> ones(4, 1);
  REQUIRE_THAT(model.expected_loss(0.2, 20, ones), WithinAbs(loss, 1e-12));
  REQUIRE_THAT(model.rate(0.2), WithinAbs(rate, 1e-12));
  REQUIRE_THAT(model.rate(model.stability_limit()), WithinAbs(1, 1e-12));
  REQUIRE_THAT(model.expected_loss(3, 101, ones) / model.expected_loss(3, 100, ones),
               WithinRel(model.rate(3), 1e-10));
}

TEST_CASE("Equal and zero eigenvalues give the spherical theory", "[theory]") {
  const auto distribution = GENERATE(Distribution::kGaussian, Distribution::kRademacher,
                                     Distribution::kSphere, Distribution::kOrthogonal);
  const int64_t population = GENERATE(2, 5);
  CAPTURE(distribution, population);
  const theory::Diagonal diagonal(
      {.eigenvalues = {1, 0, 1, 1, 0}, .distribution = distribution, .population = population});
  const theory::Spherical spherical(
      {.variance = theory::variance_constant(
           {.distribution = distribution, .dimension = 5, .population = population}, 3)});
  REQUIRE_THAT(diagonal.rate(0.3), WithinAbs(spherical.rate(0.3), 1e-14));
  REQUIRE_THAT(diagonal.stability_limit(), WithinAbs(spherical.stability_limit(), 1e-14));
  REQUIRE_THAT(diagonal.best().rate,
               WithinAbs(spherical.best().value_or(theory::Optimum{}).rate, 1e-14));
  REQUIRE_THAT(diagonal.expected_loss(0.3, 9, std::vector<double>{2, 7, 0, 0, 1}),
               WithinRel(2 * spherical.expected_loss_ratio(0.3, 9), 1e-13));
}

TEST_CASE("The PL bound holds up to its limit, and the paper's formula fails past it", "[theory]") {
  const theory::Diagonal exact({.eigenvalues = {1, 0.1}});
  const theory::PlBound bound({.smoothness = 1, .mu = 0.1, .variance = 3});
  const auto factor = [&](double alpha, const std::vector<double>& start) {
    return exact.expected_loss(alpha, 1, start) / exact.expected_loss(alpha, 0, start);
  };
  REQUIRE(bound.limit() == 0.5);
  REQUIRE_THAT(bound.best().rate, WithinAbs(1 - (0.1 / 4), 1e-15));
  for (const double alpha : {0.01, 0.25, 0.5}) {
    REQUIRE(factor(alpha, {1, 0}) <= bound.rate(alpha));
    REQUIRE(factor(alpha, {0, 1}) <= bound.rate(alpha));
  }
  // Eq. 31 would promise 1.2.
  REQUIRE_THAT(factor(1, {1, 0}), WithinAbs(2.1, 1e-14));
  REQUIRE_THROWS_WITH(bound.rate(1), ContainsSubstring("2 / (L (1 + c)) = 0.5"));
}

TEST_CASE("Spectra and constants out of range are refused", "[theory]") {
  REQUIRE_THROWS_WITH(theory::Diagonal({.eigenvalues = {1, -1}}),
                      ContainsSubstring("not negative"));
  REQUIRE_THROWS_WITH(theory::Diagonal({.eigenvalues = {0}}), ContainsSubstring("largest"));
  REQUIRE_THROWS_WITH(theory::Diagonal({}), ContainsSubstring("at least 1"));
  REQUIRE_THROWS_WITH(theory::PlBound({.smoothness = 1, .mu = 2}),
                      ContainsSubstring("at most the"));
}

}  // namespace fwdgrad::testing
