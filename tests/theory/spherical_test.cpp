#include "fwdgrad/theory/spherical.h"

#include <cmath>

#include "support/catch.h"

namespace fwdgrad::testing {
namespace {

using theory::Method, theory::Spherical;

const std::vector kTheoryMethods = {Method::kBackprop,    Method::kForwardGradient,
                                    Method::kMomentum,    Method::kBootstrappedControl,
                                    Method::kBiasControl, Method::kSyntheticControl,
                                    Method::kSynthetic,   Method::kBiased};

}  // namespace

TEST_CASE("Variance constants have their closed forms", "[theory]") {
  using enum Distribution;
  const auto c = [](Distribution distribution, int64_t dimension, int64_t population,
                    std::optional<int64_t> intrinsic = {}) {
    return theory::variance_constant(
        {.distribution = distribution, .dimension = dimension, .population = population},
        intrinsic);
  };
  REQUIRE_THAT(c(kGaussian, 12, 4), WithinRel(13.0 / 4, 1e-15));
  REQUIRE_THAT(c(kRademacher, 12, 4), WithinRel(11.0 / 4, 1e-15));
  REQUIRE_THAT(c(kSphere, 12, 4), WithinRel(11.0 / 4, 1e-15));
  REQUIRE_THAT(c(kOrthogonal, 12, 4), WithinRel(2.0, 1e-15));
  REQUIRE_THAT(c(kGaussian, 1000, 4, 3), WithinRel(1.0, 1e-15));
  REQUIRE_THAT(c(kSphere, 12, 4, 3), WithinRel(46.0 / 56, 1e-15));
  for (const auto distribution : {kRademacher, kSphere, kOrthogonal}) {
    REQUIRE(c(distribution, 1, 1) == 0);
  }
}

TEST_CASE("FG's rate, limit and steps keep their digits at any dimension", "[theory]") {
  const double c = GENERATE(0.01, 101.0, 1e6, 1e12);
  CAPTURE(c);
  const Spherical fg({.variance = c});
  const double alpha = fg.best().value_or(theory::Optimum{}).learning_rate;
  REQUIRE_THAT(alpha, WithinRel(1 / (1 + c), 1e-15));
  REQUIRE_THAT(fg.gap(alpha), WithinRel(1 / (1 + c), 1e-13));
  REQUIRE_THAT(fg.stability_limit(), WithinRel(2 / (1 + c), 1e-13));
  REQUIRE_THAT(static_cast<double>(fg.steps_to_reach(alpha, 1e-3).value_or(0)),
               WithinRel(std::ceil(std::log(1e3) / std::log1p(1 / c)), 1e-6));
  REQUIRE_FALSE(fg.steps_to_reach(2.01 * alpha, 1e-3));
}

TEST_CASE("The expected loss includes the transient", "[theory]") {
  const auto [method, expected] = GENERATE(table<Method, double>({
      {Method::kMomentum, 0.243980683380},
      {Method::kBootstrappedControl, 0.425835968924},
      {Method::kSyntheticControl, 0.083638120933},
      {Method::kSynthetic, 0.126622720118},
      {Method::kBiasControl, 4.958347220638},
  }));
  const Spherical model({.method = method, .variance = 101, .beta = 0.02});
  REQUIRE_THAT(model.expected_loss_ratio(0.01, 100) / 2, WithinAbs(expected, 1e-12));
  REQUIRE(model.expected_loss_ratio(0.01, 0) == 1);
  REQUIRE(std::isinf(model.expected_loss_ratio(1e3, 1'000'000)));
}

TEST_CASE("No rate beats the best one, and none past the limit is stable", "[theory]") {
  const auto method = GENERATE(from_range(kTheoryMethods));
  const double variance = GENERATE(0.0, 0.3, 101.0, 1e7, 1e11);
  const double beta = GENERATE(1e-8, 1e-3, 0.4, 1.0);
  CAPTURE(method, variance, beta);
  const Spherical model({.method = method, .variance = variance, .beta = beta});
  const double limit = model.stability_limit();
  const auto best = model.best();
  const bool hopeless = method == Method::kBiasControl && beta * (1 + variance) >= 2;
  REQUIRE(best.has_value() != hopeless);
  const double best_gap = best ? model.gap(best->learning_rate) : 0;
  for (int tenth = -250; tenth < 100; ++tenth) {
    const double alpha = 1.01 * std::pow(10.0, tenth / 10.0);
    CAPTURE(alpha, limit);
    REQUIRE((model.gap(alpha) > 0) == (alpha < limit));
    REQUIRE(model.gap(alpha) <= best_gap * (1 + 1e-9));
  }
}

TEST_CASE("The synthetic gradient's rate is exact at critical damping", "[theory]") {
  const Spherical sg({.method = Method::kSynthetic, .beta = 0.75});
  REQUIRE_THAT(sg.rate(3), WithinAbs(0.25, 1e-15));
  REQUIRE_THAT(sg.stability_limit(), WithinRel(2 * (2 - 0.75) / 0.75, 1e-14));
}

TEST_CASE("After the steps to a target, the loss stays below it", "[theory]") {
  const auto method = GENERATE(from_range(kTheoryMethods));
  const double alpha = GENERATE(0.003, 0.05);
  CAPTURE(method, alpha);
  const Spherical model({.method = method, .variance = 5, .beta = 0.02});
  int64_t last_above = 0;
  for (int64_t step = 0; step < 6000; ++step) {
    last_above = model.expected_loss_ratio(alpha, step) > 1e-4 ? step : last_above;
  }
  REQUIRE(model.steps_to_reach(alpha, 1e-4) == last_above + 1);
}

TEST_CASE("The population needed is the smallest that reaches the rate", "[theory]") {
  REQUIRE(theory::population_needed({.rate = 0.9, .dimension = 1000}) == 112);
  REQUIRE(theory::population_needed({.rate = 0.5, .dimension = 99}) == 100);
  REQUIRE(theory::population_needed(
              {.rate = 0, .distribution = Distribution::kOrthogonal, .dimension = 30}) == 30);
  REQUIRE_FALSE(theory::population_needed({.rate = 0, .dimension = 30}));
  // Momentum cannot beat 1 - beta.
  REQUIRE_FALSE(theory::population_needed(
      {.rate = 0.85, .method = Method::kMomentum, .beta = 0.1, .dimension = 30}));
}

TEST_CASE("The theory refuses values with their rule", "[theory]") {
  REQUIRE_THROWS_WITH(Spherical({.variance = -1}), ContainsSubstring("not negative"));
  REQUIRE_THROWS_WITH(Spherical({}), ContainsSubstring("must be given"));
  REQUIRE_THROWS_WITH(
      theory::population_needed({.method = Method::kMomentum, .intrinsic_dimension = 1}),
      ContainsSubstring("only plain FG"));
  REQUIRE_THROWS_WITH(Spherical({.method = Method::kMomentum, .variance = 1, .beta = 0}),
                      ContainsSubstring("above 0"));
  REQUIRE_THROWS_WITH(Spherical({.variance = 1}).rate(std::nan("")), ContainsSubstring("finite"));
  REQUIRE_THROWS_WITH(Spherical({.variance = 1}).expected_loss_ratio(0.1, -1),
                      ContainsSubstring("negative"));
  REQUIRE_THROWS_WITH(Spherical({.variance = 1}).steps_to_reach(0.1, 2),
                      ContainsSubstring("below 1"));
}

}  // namespace fwdgrad::testing
