#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("Ask and tell give what backward gives", "[ask]") {
  const Classifier problem({4, 5, 3}, 6);
  const int variant = GENERATE(range(0, 5));
  const EstimatorOptions options{
      .population = 5,
      .probe = probe_number(GENERATE(1, 2, 3)),
      .guess = variant == 1 ? fixed_guess(torch::linspace(0, 1, 43)) : nullptr,
      .rule = variant == 2 ? Rule(CentredRanks{}) : MeanOfSlopes{},
      .rank = variant == 3 ? 1 : 0,
      .guide = variant == 4 ? std::optional(Guide{}) : std::nullopt};
  Estimator inside(*problem.mlp, options);
  Estimator outside(*problem.mlp, options);
  const auto before = flat_copy(problem.mlp->parameters());

  for (int step = 0; step < 2; ++step) {
    const auto candidates = outside.ask();
    std::vector<double> losses(candidates.size());
    for (int64_t i = 0; i < candidates.size(); ++i) {
      losses[i] = candidates.evaluate(i, [&] { return problem.objective()().item<double>(); });
    }
    problem.mlp.ptr()->zero_grad();
    const auto told = outside.tell(candidates, losses);
    require_same_estimate(told, inside.estimate(problem.objective()), 1e-10);
    REQUIRE(problem.mlp->parameters()[0].grad().equal(told.gradients[0]));
  }
  REQUIRE(flat_copy(problem.mlp->parameters()).equal(before));
}

TEST_CASE("Candidates come in pairs about the weights as they were when asked", "[ask]") {
  const auto x = torch::linspace(0, 1, 4, at::kDouble);
  const Estimator estimator({x}, {.population = 3, .probe = Antithetic{.sigma = 0.5}});
  const auto steps = 0.5 * estimator.directions()->dense();
  const auto expected = torch::stack({x + steps, x - steps}, 1).flatten(0, 1);
  const auto candidates = estimator.ask();
  x.zero_();
  REQUIRE(relative_gap(candidates.dense(), expected) < 1e-15);
  REQUIRE_THROWS_WITH(candidates[6], ContainsSubstring("from 0 to 5"));
}

TEST_CASE("An antithetic population of S takes 2 S evaluations, whatever the chunks", "[ask]") {
  const int64_t population = GENERATE(1, 3, 7);
  const auto x = torch::ones({2});
  Estimator estimator(
      {x}, {.population = population, .probe = Antithetic{}, .batched = false, .chunk_size = 4});
  REQUIRE(estimator.ask().size() == 2 * population);
  int64_t calls = 0;
  estimator.estimate([&] { return x.sum(); });  // The first step also checks that the loss repeats.
  estimator.estimate([&] {
    ++calls;
    return x.sum();
  });
  REQUIRE(calls == 2 * population);
}

TEST_CASE("Candidates that failed are counted, and the estimate stays finite", "[ask]") {
  const auto x = torch::ones({3});
  const bool ranked = GENERATE(false, true);
  Estimator estimator({x}, {.population = 8,
                            .probe = Antithetic{.sigma = 0.1},
                            .rule = ranked ? Rule(CentredRanks{}) : MeanOfSlopes{}});
  auto candidates = estimator.ask();
  const auto losses = candidates.dense().square().sum(1);
  losses[3] = std::nan("");
  losses[8] = std::numeric_limits<double>::infinity();
  const auto some = estimator.tell(candidates, losses);
  REQUIRE(some.failures() == 2);
  REQUIRE(some.dense().isfinite().all().item<bool>());
  REQUIRE(some.dense().ne(0).all().item<bool>());
  REQUIRE(some.loss.isfinite().item<bool>());

  const double constant = GENERATE(7.0, std::nan(""));
  candidates = estimator.ask();
  const auto all = estimator.tell(candidates, std::vector(16, constant));
  REQUIRE(all.failures() + all.zero_slopes() == 8);
  REQUIRE(all.dense().eq(0).all().item<bool>());
}

TEST_CASE("Evaluated candidates share one dropout mask, and advance buffers once", "[ask]") {
  torch::manual_seed(1);
  nn::Sequential net(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.5));
  net->to(at::kDouble);
  const auto inputs = torch::randn({6, 4}, at::kDouble);
  const auto loss = [&] { return net->forward(inputs).sin().sum(); };
  const EstimatorOptions options{.population = 4, .probe = Antithetic{}};
  Estimator estimator(*net, options);
  const auto candidates = estimator.ask();
  std::vector<double> losses(candidates.size());
  std::vector<at::Tensor> own_draws;
  torch::manual_seed(2);
  for (int64_t i = 0; i < candidates.size(); ++i) {
    losses[i] = candidates.evaluate(i, [&] { return loss().item<double>(); });
    own_draws.push_back(torch::rand({}));
  }
  REQUIRE_FALSE(own_draws[1].equal(own_draws[2]));
  REQUIRE(net->named_buffers()["1.num_batches_tracked"].item<int64_t>() == 1);
  torch::manual_seed(2);
  const auto expected = Estimator(*net, options).estimate(loss);
  require_same_estimate(estimator.tell(candidates, losses), expected, 1e-10);
}

TEST_CASE("Losses for other candidates are refused, and use up no step", "[ask]") {
  const auto x = torch::ones({3});
  Estimator estimator({x}, {.population = 7, .probe = Antithetic{}});
  const auto candidates = estimator.ask();
  REQUIRE_THROWS_WITH(estimator.tell(candidates, torch::zeros(13)),
                      ContainsSubstring("14 candidates") && ContainsSubstring("[13]"));
  REQUIRE_THROWS_WITH(
      Estimator({x.clone()}, estimator.options()).tell(candidates, torch::zeros(14)),
      ContainsSubstring("other parameters"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.probe = Plain{}}).tell(candidates, torch::zeros(14)),
                      ContainsSubstring("another estimator"));
  REQUIRE_FALSE(x.grad().defined());
  estimator.tell(candidates, torch::zeros(14));
  REQUIRE_THROWS_WITH(estimator.tell(candidates, torch::zeros(14)),
                      ContainsSubstring("this is step 1"));
  REQUIRE_THROWS_WITH(Estimator({x}).ask(), ContainsSubstring("Antithetic"));
}

}  // namespace fwdgrad::testing
