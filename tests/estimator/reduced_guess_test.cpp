#include "support/guesses.h"
#include "support/simd_targets.h"

namespace fwdgrad::testing {
namespace {

/// A fixed guess, which keeps the feedback of its last step.
struct ListeningGuess final : Guess {
  explicit ListeningGuess(at::Tensor fixed) : value(std::move(fixed)) {}

  at::Tensor predict(const GuessContext& /*context*/) override { return value; }
  void update(const GuessFeedback& feedback) override { heard = feedback; }

  at::Tensor value;
  GuessFeedback heard;
};

/// The first layer has 18 of the 24 parameters, and the one example sees only 2 dimensions of
/// those.
Classifier mostly_unseen() { return {{8, 2, 2}, 1, Activation::kTanh}; }

/// With `mostly_unseen`, this many members spare enough normals to take the reduced draw.
constexpr int64_t kManyMembers = 2048;

/// The part of `vector` that is in the first layer and orthogonal to the example.
at::Tensor unseen_part(const Classifier& problem, const at::Tensor& vector) {
  const auto x = torch::cat({problem.inputs[0], torch::ones({1}, at::kDouble)});
  const auto layer =
      torch::cat({vector.slice(0, 0, 16).view({2, 8}), vector.slice(0, 16, 18).view({2, 1})}, 1);
  const auto rest = layer - (layer.mv(x).outer(x) / x.dot(x));
  return torch::cat({rest.slice(1, 0, 8).flatten(), rest.select(1, 8), vector.new_zeros({6})});
}

/// Each row holds a step's plain estimate, followed by its residual.
at::Tensor joint_samples(const Classifier& problem, const at::Tensor& m, EstimatorOptions options) {
  const auto guess = std::make_shared<ListeningGuess>(m);
  options.guess = guess;
  options.population = kManyMembers;
  Estimator estimator(*problem.mlp, options);
  REQUIRE(estimator.estimate(problem.objective()).reduced_draw == options.reduced_draw);
  std::vector<at::Tensor> samples(1500);
  std::ranges::generate(samples, [&] {
    estimator.estimate(problem.objective());
    return torch::cat({guess->heard.plain, guess->heard.residual});
  });
  return torch::stack(samples);
}

/// The products of each row's entries, once `mean` is taken away.
at::Tensor centred_products(const at::Tensor& samples, const at::Tensor& mean) {
  const auto centred = samples - mean;
  return centred.unsqueeze(1) * centred.unsqueeze(2);
}

}  // namespace

TEST_CASE("With a guess, the reduced draw has FG's joint mean and covariance", "[reduced][guess]") {
  const Classifier problem = mostly_unseen();
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  const auto random = torch::randn_like(g) * g.norm() / 5;
  const auto unseen = unseen_part(problem, random);
  // The second guess is mostly unseen, and of the third only rounding errors are.
  const int kind = GENERATE(0, 1, 2);
  CAPTURE(kind);
  const std::vector<at::Tensor> guesses{(g / 2) + random, 3 * unseen, random - unseen};
  const auto& m = guesses.at(kind);
  const auto samples = joint_samples(problem, m, {.seed = 1});

  // The estimates of a and of b from the same directions have this covariance.
  const auto between = [](const at::Tensor& a, const at::Tensor& b) {
    return ((a.dot(b) * torch::eye(24)) + b.outer(a)) / kManyMembers;
  };
  const auto r = g - m;
  const auto covariance = torch::cat({torch::cat({between(g, g), between(g, r)}, 1),
                                      torch::cat({between(r, g), between(r, r)}, 1)});
  // The worst of 1,224 distinct scores passes 5 once in 1,400 seeds.
  const auto mean = torch::cat({g, r});
  REQUIRE(worst_z_score(samples, mean) < 5);
  REQUIRE(worst_z_score(centred_products(samples, mean), covariance) < 5);
  if (kind < 2) {
    // Predicting slopes from the small directions alone would give this mean, which is far off.
    REQUIRE(worst_z_score(samples, torch::cat({g, r + unseen_part(problem, m)})) > 100);
  }
}

TEST_CASE("With a guess, reduced ES has the dense draw's mean and covariance", "[reduced][guess]") {
  const Classifier problem = mostly_unseen();
  const auto m = torch::randn({24}, at::kDouble) / 5;
  const Antithetic probe{.sigma = 0.5};
  const auto reduced = joint_samples(problem, m, {.probe = probe, .seed = 1});
  const auto dense = joint_samples(problem, m, {.probe = probe, .seed = 2, .reduced_draw = false});
  const auto mean = (reduced + dense).mean(0) / 2;

  // The bound is that of the test above.
  REQUIRE(worst_z_score(reduced - dense, torch::zeros({})) < 5);
  REQUIRE(worst_z_score(centred_products(reduced, mean) - centred_products(dense, mean),
                        torch::zeros({})) < 5);
}

TEST_CASE("With the reduced draw, a perfect guess leaves no variance", "[reduced][guess]") {
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  const Classifier problem({60, 50, 40, 3}, 9, Activation::kTanh, dtype);
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  // With a budget of one byte, the predicted slopes come from tensors and not from the kernels.
  const int64_t budget = GENERATE(0, 1);
  on_each_simd_target([&] {
    const auto estimate =
        problem.estimate({.population = 30, .guess = fixed_guess(g), .memory_budget = budget});
    REQUIRE(estimate.dense_reasons[2].empty());
    REQUIRE(relative_gap(estimate.dense(), g) < (dtype == at::kDouble ? 1e-10 : 1e-4));
  });
}

TEST_CASE("A guess of zero leaves the reduced draw's estimate as it is", "[reduced][guess]") {
  const Classifier problem({60, 50, 3}, 9);
  const auto plain = problem.estimate({.population = 30});
  const auto guided =
      problem.estimate({.population = 30, .guess = fixed_guess(torch::zeros_like(plain.dense()))});
  REQUIRE(guided.reduced_draw);
  require_same_estimate(guided, plain, 1e-12);
}

TEST_CASE("With a guess, the reduced draw leaves out members that fail", "[reduced][guess]") {
  const Classifier problem({60, 50, 3}, 9);
  const auto guess = std::make_shared<ListeningGuess>(torch::randn({3203}, at::kDouble));

  SECTION("Some fail") {
    // Steps this long overflow float32 in the second layer for only some members.
    const Classifier single({60, 50, 3}, 9, Activation::kRelu, at::kFloat);
    const auto estimate =
        single.estimate({.population = 100, .probe = Antithetic{.sigma = 1.7e18}, .guess = guess});
    REQUIRE(estimate.reduced_draw);
    REQUIRE(estimate.failures() > 0);
    REQUIRE(estimate.failures() < 100);
    REQUIRE(estimate.dense().isfinite().all().item<bool>());
  }
  SECTION("All fail") {
    problem.inputs[0][0] = std::nan("");
    const auto estimate = problem.estimate({.population = 30, .guess = guess});
    REQUIRE(estimate.reduced_draw);
    REQUIRE_FALSE(torch::cat({estimate.dense(), guess->heard.plain, guess->heard.residual})
                      .any()
                      .item<bool>());
  }
  SECTION("The guess is not finite") {
    guess->value[0] = std::nan("");
    REQUIRE(problem.estimate({.population = 30, .guess = guess}).reduced_draw);
    REQUIRE(guess->heard.plain.equal(problem.estimate({.population = 30}).dense()));
  }
}

TEST_CASE("With a guess, a step keeps to the directions that were asked for", "[reduced][guess]") {
  const Classifier problem({60, 50, 3}, 9);
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  Estimator estimator(*problem.mlp, {.population = 30, .guess = fixed_guess(torch::ones_like(g))});
  const auto slopes = estimator.directions()->project(g);
  const auto asked = estimator.estimate(problem.objective());
  REQUIRE(relative_gap(asked.slopes, slopes) < 1e-10);
  REQUIRE_THAT(asked.dense_reasons.at(0), ContainsSubstring("directions were asked for"));
  REQUIRE(estimator.estimate(problem.objective()).reduced_draw);
  estimator.set_step(0);
  REQUIRE(estimator.estimate(problem.objective()).slopes.equal(asked.slopes));
}

}  // namespace fwdgrad::testing
