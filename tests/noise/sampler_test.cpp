#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// Directions in 12 dimensions, over a matrix, a scalar and a vector.
std::shared_ptr<const Directions> twelve_dimensional(const EstimatorOptions& options,
                                                     uint64_t step = 0) {
  Estimator estimator({torch::zeros({2, 3}, at::kDouble), torch::zeros({}, at::kDouble),
                       torch::zeros({5}, at::kDouble)},
                      options);
  estimator.set_step(step);
  return estimator.directions();
}

}  // namespace

TEST_CASE("project and combine are products with the dense matrix", "[directions]") {
  const auto distribution = GENERATE(from_range(kDistributions));
  // 300 members take several chunks.
  const int64_t population = distribution == Distribution::kOrthogonal ? 7 : 300;
  const auto directions =
      twelve_dimensional({.population = population, .distribution = distribution});
  const auto matrix = directions->dense();
  torch::manual_seed(0);
  const auto v = torch::randn({2, 12}, at::kDouble);
  const auto c = torch::randn({2, population}, at::kDouble);

  REQUIRE(relative_gap(directions->project(v), v.mm(matrix.t())) < 1e-14);
  REQUIRE(relative_gap(directions->combine(c), c.mm(matrix)) < 1e-14);
  REQUIRE(detail::flatten_and_join(directions->members(2, 3), 1).equal(matrix.slice(0, 2, 5)));
  REQUIRE_THROWS_WITH(directions->project(c), ContainsSubstring("shape [..., 12]"));
  REQUIRE_THROWS_WITH(directions->members(population, 1), ContainsSubstring("cannot take 1"));
}

TEST_CASE("Directions have the geometry of their distribution", "[directions]") {
  const auto draw = [](Distribution distribution, int64_t population = 12) {
    return twelve_dimensional({.population = population, .distribution = distribution})->dense();
  };
  const auto ones = torch::ones({12}, at::kDouble);
  REQUIRE(draw(Distribution::kRademacher).abs().eq(1).all().item<bool>());
  REQUIRE(relative_gap(draw(Distribution::kSphere).square().sum(1), 12 * ones) < 1e-14);
  const auto frame = draw(Distribution::kOrthogonal);
  REQUIRE(relative_gap(frame.mm(frame.t()), 12 * ones.diag()) < 1e-14);
  // Gram-Schmidt leaves the first direction's sign alone.
  REQUIRE(relative_gap(frame[0], draw(Distribution::kSphere)[0]) < 1e-14);
  REQUIRE_THROWS_WITH(draw(Distribution::kOrthogonal, 13), ContainsSubstring("at most 12"));
}

TEST_CASE("Directions depend on the whole seed and the step, and on nothing else", "[directions]") {
  const auto draw = [](uint64_t seed, uint64_t step, int64_t population = 3) {
    return twelve_dimensional({.population = population, .seed = seed}, step)->dense();
  };
  const auto first = draw(1, 0);
  torch::manual_seed(99);
  REQUIRE(draw(1, 0).equal(first));
  REQUIRE(draw(1, 0, 10).slice(0, 0, 3).equal(first));
  REQUIRE_FALSE(draw(1, 1).eq(first).any().item<bool>());
  REQUIRE_FALSE(draw(0, 1).eq(first).any().item<bool>());
  REQUIRE_FALSE(draw(1 + (uint64_t{1} << 40), 0).eq(first).any().item<bool>());
}

TEST_CASE("Each distribution is unbiased, with its variance constant", "[directions]") {
  using enum Distribution;
  // D = 12 and S = 4.
  const auto [distribution, constant] = GENERATE(table<Distribution, double>(
      {{kGaussian, 13.0 / 4}, {kRademacher, 11.0 / 4}, {kSphere, 11.0 / 4}, {kOrthogonal, 2.0}}));
  const auto gradient = torch::linspace(-1, 2, 12, at::kDouble);
  std::vector<at::Tensor> samples;
  for (uint64_t step = 0; step < 5000; ++step) {
    const auto directions =
        twelve_dimensional({.population = 4, .distribution = distribution}, step);
    samples.push_back(directions->combine(directions->project(gradient)) / 4);
  }
  const auto estimates = torch::stack(samples);
  REQUIRE(worst_z_score(estimates, gradient) < 4.5);
  REQUIRE(worst_z_score((estimates - gradient).square().sum(1),
                        constant * gradient.square().sum()) < 4.5);
}

}  // namespace fwdgrad::testing
