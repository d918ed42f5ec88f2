#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("Low-rank directions have that rank", "[low rank]") {
  const int64_t rank = GENERATE(1, 3);
  const Estimator estimator({torch::zeros({6, 2, 4}, at::kDouble)},
                            {.population = 2, .rank = rank});
  const auto noise = estimator.directions()->members(0, 2)[0].flatten(2);
  REQUIRE(torch::linalg_matrix_rank(noise).eq(rank).all().item<bool>());
}

TEST_CASE("Factors that are never multiplied give what their products give", "[low rank]") {
  const Classifier problem({5, 7, 4, 3}, GENERATE(1, 6),
                           GENERATE(Activation::kRelu, Activation::kGelu));
  EstimatorOptions options{.population = 5,
                           .probe = probe_number(GENERATE(range(0, 4))),
                           .chunk_size = 2,
                           .rank = GENERATE(1, 3)};
  if (std::holds_alternative<Antithetic>(options.probe) && options.rank == 3) {
    options.rule = CentredRanks{};
  }
  const auto fused = problem.estimate(options);
  options.backend = Backend::kTorch;
  REQUIRE(fused.backend == Backend::kFused);
  require_same_estimate(fused, problem.estimate(options), 1e-10);
}

TEST_CASE("With a split batch, each member's slope is that of its own examples", "[low rank]") {
  const int64_t each = GENERATE(1, 2);
  const Classifier problem({5, 7, 3}, 5 * each);
  EstimatorOptions options{
      .population = 5, .probe = probe_number(GENERATE(0, 1)), .chunk_size = 2, .rank = 1};
  std::vector<at::Tensor> slopes;
  for (int64_t s = 0; s < 5; ++s) {
    const auto own = problem.mlp->cross_entropy(problem.inputs.narrow(0, s * each, each),
                                                problem.labels.narrow(0, s * each, each));
    slopes.push_back(Estimator(*problem.mlp, options).estimate(own).slopes[s]);
  }
  options.split_batch = true;
  const auto expected =
      Estimator(*problem.mlp, options).directions()->combine(torch::stack(slopes) / 5);
  REQUIRE(relative_gap(problem.estimate(options).dense(), expected) < 1e-10);

  options.population = 3;
  REQUIRE_THROWS_WITH(problem.estimate(options), ContainsSubstring("do not divide among 3"));
}

TEST_CASE("Low-rank noise has its stated mean and variance", "[low rank]") {
  const Classifier problem({2, 3, 2}, 4);
  const Estimator estimator(*problem.mlp, {.population = 50, .rank = GENERATE(1, 2)});
  const auto diagnosis = diagnose(estimator, problem.objective(), {.samples = 10'000});
  require_law(diagnosis);
  // There are samples enough to tell it from the variance of full rank.
  const double full_rank = (17 + 1) / 50.0;
  REQUIRE(diagnosis.variance.value > full_rank + (5 * diagnosis.variance.standard_error));
}

TEST_CASE("Rank-one signs on one matrix have the variance (p q - 1) / S", "[low rank]") {
  const auto x = torch::zeros({20'000, 2, 3}, at::kDouble);
  const auto g = torch::arange(6, at::kDouble) - 1;
  const auto estimates = Estimator({x}, {.population = 2,
                                         .distribution = Distribution::kRademacher,
                                         .problem_dims = 1,
                                         .rank = 1})
                             .estimate([&] { return x.flatten(1).matmul(g); })
                             .dense();
  REQUIRE(worst_z_score(estimates, g) < 4);
  REQUIRE(worst_z_score((estimates - g).square().sum(1), g.dot(g) * (6 - 1) / 2) < 4);
}

}  // namespace fwdgrad::testing
