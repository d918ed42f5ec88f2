#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("Each independent problem has its own directions and estimate", "[problems]") {
  const auto distribution = GENERATE(from_range(kDistributions));
  const bool dual = GENERATE(true, false);
  const bool batched = GENERATE(true, false);
  const bool guided = GENERATE(true, false);
  CAPTURE(distribution, dual, batched, guided);
  torch::manual_seed(0);
  const auto a = torch::randn({2, 3, 2, 2}, at::kDouble);
  const auto b = torch::randn({2, 3}, at::kDouble);
  const auto g = torch::cat({a.flatten(2), b.unsqueeze(2)}, 2);
  const auto m = guided ? torch::randn_like(g) : torch::zeros_like(g);
  Estimator estimator({a, b}, {.population = 4,
                               .probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 0.5},
                               .distribution = distribution,
                               .batched = batched,
                               .chunk_size = 3,
                               .guess = guided ? fixed_guess(m) : nullptr,
                               .problem_dims = 2});
  const auto loss = [&] { return 0.5 * (b.t().square().t() + a.square().sum({2, 3})); };
  const auto directions = estimator.directions();
  const auto e = directions->dense();
  const auto estimate = estimator.estimate(loss);

  REQUIRE(estimate.looped() != batched);
  REQUIRE_FALSE(e[0][0].equal(e[1][2]));
  if (distribution == Distribution::kOrthogonal) {
    REQUIRE(relative_gap(e.matmul(e.mT()), 5 * torch::eye(4).expand({2, 3, 4, 4})) < 1e-13);
  }
  REQUIRE(relative_gap(estimate.slopes, (e * g.unsqueeze(2)).sum(3)) < 1e-13);
  REQUIRE(relative_gap(estimate.dense(), m + directions->combine(directions->project(g - m)) / 4) <
          1e-13);
  REQUIRE(estimate.loss.sizes() == b.sizes());
}

TEST_CASE("A problem that fails leaves the others alone", "[problems]") {
  const auto name = GENERATE(from_range(kGuesses));
  const auto second_estimate = [&](double first) {
    const auto x = torch::ones({2, 5}, at::kDouble);
    x[0] = first;
    Estimator estimator({x}, {.population = 3, .guess = guess_named(name, 0.1), .problem_dims = 1});
    const auto loss = [&] { return x.square().sum(1); };
    estimator.estimate(loss);
    return estimator.estimate(loss);
  };
  const auto failed = second_estimate(std::nan(""));
  REQUIRE(failed.failures() == 3);
  REQUIRE(failed.dense()[0].eq(0).all().item<bool>());
  REQUIRE(failed.dense()[1].equal(second_estimate(2).dense()[1]));
}

TEST_CASE("Shapes that do not fit the problems are refused", "[problems]") {
  const auto x = torch::ones({2, 3});
  REQUIRE_THROWS_WITH(Estimator({x}, {.problem_dims = 1}).estimate([&] { return x.sum(); }),
                      ContainsSubstring("a loss for each problem, of shape [2]"));
  REQUIRE_THROWS_WITH(Estimator({x, torch::ones({3})}, {.problem_dims = 1}).directions(),
                      ContainsSubstring("share that many"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.problem_dims = 3}).directions(),
                      ContainsSubstring("[2, 3]"));
}

TEST_CASE("Descents have the exact theory's expected loss", "[problems][theory]") {
  using theory::Method;
  const auto [method, name] = GENERATE(table<Method, std::string>({
      {Method::kForwardGradient, ""},
      {Method::kMomentum, ""},
      {Method::kBootstrappedControl, "bootstrapped"},
      {Method::kBiasControl, "bias"},
      {Method::kSyntheticControl, "synthetic"},
  }));
  const auto distribution = GENERATE(from_range(kDistributions));
  CAPTURE(method, distribution);
  const auto quadratic = Quadratic::spherical(torch::ones({4000, 6}, at::kDouble));
  Estimator estimator(*quadratic, {.population = 3,
                                   .distribution = distribution,
                                   .guess = name.empty() ? nullptr : guess_named(name, 0.2),
                                   .problem_dims = 1});
  optim::Momentum optimizer(quadratic->parameters(), optim::MomentumOptions(0.2).beta(
                                                         method == Method::kMomentum ? 0.2 : 1));
  for (int step = 0; step < 8; ++step) {
    optimizer.zero_grad();
    estimator.backward([&] { return quadratic->forward(); });
    optimizer.step();
  }
  const double variance =
      theory::variance_constant({.distribution = distribution, .dimension = 6, .population = 3});
  const theory::Spherical model({.method = method, .variance = variance, .beta = 0.2});
  REQUIRE(worst_z_score(quadratic->forward(),
                        torch::tensor(3 * model.expected_loss_ratio(0.2, 8))) < 4.5);
}

}  // namespace fwdgrad::testing
