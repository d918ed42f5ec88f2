#include <numbers>

#include "support/guesses.h"

namespace fwdgrad::testing {

TEST_CASE("Projection is D / S times the gradient's projection on the directions", "[rules]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto guess = GENERATE(false, true) ? torch::linspace(-1, 1, 43, at::kDouble) : at::Tensor();
  // A budget of one byte takes the Gram matrix a row at a time.
  Estimator estimator(*problem.mlp, {.population = 7,
                                     .distribution = GENERATE(from_range(kDistributions)),
                                     .backend = GENERATE(Backend::kFused, Backend::kTorch),
                                     .guess = guess.defined() ? fixed_guess(guess) : nullptr,
                                     .memory_budget = GENERATE(0, 1),
                                     .rule = Projection{}});
  const auto rows = estimator.directions()->dense();
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  const auto m = guess.defined() ? guess : torch::zeros_like(g);
  const auto expected = m + (torch::linalg_pinv(rows).mv(rows.mv(g - m)) * 43 / 7);
  REQUIRE(relative_gap(estimator.estimate(problem.objective()).dense(), expected) < 1e-10);
}

TEST_CASE("Projection is unbiased, with the variance D / S - 1", "[rules]") {
  const Classifier problem({3, 3}, 4);
  const auto diagnosis = diagnose(Estimator(*problem.mlp, {.population = 4, .rule = Projection{}}),
                                  problem.objective(), {.samples = 1000});
  REQUIRE_THAT(diagnosis.predicted_variance.value_or(0), WithinRel((12.0 / 4) - 1, 1e-10));
  require_law(diagnosis);
}

TEST_CASE("Gauss-Newton solves the damped system in the span of the directions", "[rules]") {
  const Classifier problem({4, 5, 3}, 6, Activation::kTanh);
  const bool es = GENERATE(false, true);
  Estimator estimator(*problem.mlp, {.population = 7,
                                     .probe = es ? Probe(Antithetic{.sigma = 1e-5}) : Dual{},
                                     .distribution = Distribution::kSphere,
                                     .backend = GENERATE(Backend::kFused, Backend::kTorch),
                                     .chunk_size = 3,
                                     .rule = GaussNewton{.damping = 0.01}});
  const auto v = estimator.directions()->dense() / std::sqrt(43);
  const auto parameters = problem.mlp->parameters();
  auto curvature = torch::zeros({7, 7}, at::kDouble);
  for (int64_t b = 0; b < 6; ++b) {
    std::vector<at::Tensor> jacobian;
    for (int64_t c = 0; c < 3; ++c) {
      jacobian.push_back(
          backprop([&] { return problem.mlp->forward(problem.inputs)[b][c]; }, parameters));
    }
    const auto z = torch::stack(jacobian).mm(v.t());
    const auto p = problem.mlp->forward(problem.inputs)[b].softmax(0).detach();
    curvature += z.t().mm(p.diag() - p.outer(p)).mm(z) / 6;
  }
  curvature += 0.01 * torch::linalg_eigvalsh(curvature)[-1] * torch::eye(7, at::kDouble);
  const auto slopes = v.mv(backprop(problem.objective(), parameters));

  const auto estimate = estimator.estimate(problem.objective());
  REQUIRE(relative_gap(estimate.dense(), v.t().mv(torch::linalg_solve(curvature, slopes))) <
          (es ? 1e-6 : 1e-10));
  REQUIRE(relative_gap(estimate.loss, problem.objective()()) < 1e-8);
}

TEST_CASE("Undamped Gauss-Newton on a sphere is the projection", "[rules]") {
  const auto x = torch::linspace(-1, 2, 10, at::kDouble);
  const auto sphere =
      Objective::squared_error([&] { return x.unsqueeze(0); }, torch::zeros({1, 10}));
  const auto estimate = [&](const Rule& rule) {
    return Estimator({x}, {.population = 4, .rule = rule}).estimate(sphere).dense();
  };
  REQUIRE(relative_gap(estimate(GaussNewton{.damping = 0}), estimate(Projection{}) * 4 / 10) <
          1e-10);
}

TEST_CASE("Every rule moves nothing when the batch holds a NaN", "[rules]") {
  const Classifier problem({4, 5, 3}, 6);
  problem.inputs[0][0] = std::nan("");
  const auto estimate = problem.estimate(
      {.population = 3,
       .probe = Antithetic{},
       .rule = GENERATE(Rule(CentredRanks{}), Rule(Projection{}), Rule(GaussNewton{}))});
  REQUIRE(estimate.failures() == 3);
  REQUIRE(estimate.dense().eq(0).all().item<bool>());
}

TEST_CASE("Ties share their mean rank, and failures tie for last", "[rules]") {
  const auto ranks = [](const std::vector<double>& losses) {
    return centred_ranks(torch::tensor(losses, at::kDouble));
  };
  REQUIRE(relative_gap(ranks({1, 1, 2, 3}),
                       torch::tensor({-2.0, -2.0, 1.0, 3.0}, at::kDouble) / 6) < 1e-15);
  const double infinity = std::numeric_limits<double>::infinity();
  REQUIRE(ranks({std::nan(""), 2, infinity, 1, -infinity}).equal(ranks({9, 2, 9, 1, 9})));
  REQUIRE(ranks({5, 5, 5}).eq(0).all().item<bool>());
}

TEST_CASE("Ranks ignore any increasing transform, on every backend", "[rules]") {
  const Classifier problem({4, 5, 3}, 6);
  const EstimatorOptions options{
      .population = 5, .probe = probe_number(GENERATE(1, 2, 3)), .rule = CentredRanks{}};
  const auto transformed =
      Estimator(*problem.mlp, options).estimate([&] { return problem.objective()().exp() - 7; });
  REQUIRE(relative_gap(problem.estimate(options).dense(), transformed.dense()) < 1e-12);
}

TEST_CASE("For a small sigma, ranks give the gradient's direction times a constant", "[rules]") {
  constexpr int64_t kPairs = 4;
  const auto x = torch::zeros({20'000, 3}, at::kDouble);
  const auto g = torch::tensor({3.0, 0.0, -4.0}, at::kDouble);
  const auto estimate = Estimator({x}, {.population = kPairs,
                                        .probe = Antithetic{.sigma = 0.01},
                                        .problem_dims = 1,
                                        .rule = CentredRanks{}})
                            .estimate([&] { return x.matmul(g); });
  const double n = 2 * kPairs;
  const double constant =
      std::numbers::inv_sqrtpi * (((n - 2) / 2) + (1 / std::numbers::sqrt2)) / (n - 1);
  REQUIRE(worst_z_score(0.01 * estimate.dense(), constant * g / 5) < 4);
}

TEST_CASE("Each combination knows whether it is unbiased", "[rules]") {
  const auto guess = guess_named("bias", 0.1);
  for (const EstimatorOptions& options :
       std::vector<EstimatorOptions>{{},
                                     {.probe = Plain{}},
                                     {.guess = guess},
                                     {.rule = Projection{}},
                                     {.perturb = Perturb::kRange},
                                     {.rank = 1},
                                     {.guide = Guide{.unbiased = true}}}) {
    REQUIRE(is_unbiased(options));
  }
  for (const EstimatorOptions& options :
       std::vector<EstimatorOptions>{{.probe = Antithetic{}, .rule = CentredRanks{}},
                                     {.guess = guess, .guess_use = AlongGuess{}},
                                     {.rule = GaussNewton{}},
                                     {.perturb = Perturb::kTranspose},
                                     {.guide = Guide{}}}) {
    REQUIRE_FALSE(is_unbiased(options));
  }
}

TEST_CASE("Parts that do not go together are refused with the reason", "[rules]") {
  const auto guess = guess_named("bias", 0.1);
  const auto x = torch::ones({3});
  for (const auto& [options, reason] : std::vector<std::pair<EstimatorOptions, std::string>>{
           {{.rule = CentredRanks{}}, "Dual measures none"},
           {{.probe = Plain{}, .rule = CentredRanks{}}, "2 losses"},
           {{.probe = Plain{}, .rule = Projection{}}, "neither Plain"},
           {{.guess = guess, .rule = GaussNewton{}}, "takes no guess"},
           {{.rule = GaussNewton{}}, "Objective::cross_entropy"},
           {{.rule = GaussNewton{.damping = -1}}, "but is -1"},
           {{.memory_budget = -1}, "but is -1"},
           {{.perturb = Perturb::kActivations, .rank = 1}, "applies to weights"},
           {{.distribution = Distribution::kSphere, .rank = 1}, "Gaussian or Rademacher"},
           {{.split_batch = true}, "needs a rank"},
           {{.rank = 1, .split_batch = true}, "fused backend"},
           {{.guide = Guide{.mix = 0}}, "mix must be above 0"},
           {{.guess = guess, .guide = Guide{}}, "Choose one"},
           {{.probe = Antithetic{}, .backend = Backend::kSimulated}, "plain Gaussian FG"}}) {
    REQUIRE_THROWS_WITH(Estimator({x}, options).estimate([&] { return x.sum(); }),
                        ContainsSubstring(reason));
  }
}

TEST_CASE("Standardised losses follow FZOO's formula, and leave out a member that failed",
          "[rules]") {
  const auto x = torch::zeros({5}, at::kDouble);
  // Each list's perturbed losses are 1, 2 and 6, whose standard deviation is the root of 7.
  const auto [probe, losses, differences] =
      GENERATE(table<Probe, std::vector<double>, std::vector<double>>(
          {{OneSided{.sigma = 0.1}, {1, 2, NAN, 6, 4}, {-3, -2, 0, 2}},
           {Plain{.sigma = 0.1}, {1, 2, NAN, 6}, {-2, -1, 0, 3}}}));
  Estimator estimator({x}, {.population = 4, .probe = probe, .rule = StandardisedLosses{}});
  const auto expected =
      estimator.directions()->combine(torch::tensor(differences, at::kDouble) / (3 * std::sqrt(7)));
  REQUIRE(relative_gap(estimator.tell(estimator.ask(), losses).dense(), expected) < 1e-12);
  const std::vector<double> level(losses.size(), 3);
  REQUIRE_FALSE(estimator.tell(estimator.ask(), level).dense().any().item<bool>());
}

}  // namespace fwdgrad::testing
