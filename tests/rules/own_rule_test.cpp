#include "support/guesses.h"
#include "support/own_parts.h"

namespace fwdgrad::testing {
namespace {

at::Tensor mean_of_slopes(const Readings& readings) {
  return readings.slopes() / readings.slopes().size(-1);
}

}  // namespace

TEST_CASE("A user's rule sees the perturbed losses, on every path", "[own]") {
  const Classifier problem({4, 5, 3}, 6);
  EstimatorOptions options{
      .population = 5, .probe = Antithetic{.sigma = 0.1}, .rule = std::make_shared<Standardised>()};
  Estimator asker(*problem.mlp, options);
  const auto e = asker.directions()->dense();
  const auto candidates = asker.ask();
  std::vector<double> values(10);
  for (int i = 0; i < 10; ++i) {
    values[i] = candidates.evaluate(i, [&] { return problem.objective()().item<double>(); });
  }
  const auto losses = torch::tensor(values, at::kDouble).view({5, 2});
  const auto expected = e.t().mv(losses.select(1, 0) - losses.select(1, 1)) /
                        losses.std(/*unbiased=*/false) / 0.2 / 5;

  REQUIRE(relative_gap(asker.tell(candidates, values).dense(), expected) < 1e-10);
  REQUIRE(relative_gap(problem.estimate(options).dense(), expected) < 1e-10);
  options.backend = Backend::kTorch;
  REQUIRE_FALSE(problem.estimate(options).looped());
  REQUIRE(relative_gap(problem.estimate(options).dense(), expected) < 1e-10);

  const auto start = flat_copy(problem.mlp->parameters());
  optim::LeanES(*problem.mlp, 1.0, options).step(problem.objective());
  REQUIRE(relative_gap(start - flat_copy(problem.mlp->parameters()), expected) < 1e-10);
}

TEST_CASE("A user's rule sees each independent problem's losses apart", "[own]") {
  const auto x = torch::linspace(1, 2, 8, at::kDouble).view({2, 4});
  const auto estimate = [&](double second_size) {
    const auto sizes = torch::tensor({1.0, second_size}, at::kDouble);
    return Estimator({x}, {.population = 3,
                           .probe = OneSided{.sigma = 0.1},
                           .problem_dims = 1,
                           .rule = std::make_shared<Standardised>()})
        .estimate([&] { return sizes * x.square().sum(1); })
        .dense();
  };
  REQUIRE(relative_gap(estimate(1e6), estimate(1)) < 1e-10);
}

TEST_CASE("A user's mean of slopes is the library's, with a guess too", "[own]") {
  const Classifier problem({4, 5, 3}, 6);
  const RuleTraits traits{.unbiased = true, .linear = true, .averages = GENERATE(false, true)};
  const EstimatorOptions built_in{
      .population = 4,
      .guess = GENERATE(false, true) ? fixed_guess(torch::linspace(-1, 1, 43)) : nullptr};
  EstimatorOptions own = built_in;
  own.rule = std::make_shared<RuleFrom>(mean_of_slopes, traits);
  REQUIRE(is_unbiased(own));
  require_same_estimate(problem.estimate(own), problem.estimate(built_in), 1e-12);
}

TEST_CASE("A user's rule is diagnosed, and promises nothing unless it says so", "[own]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto twice = [](const Readings& readings) { return 2 * mean_of_slopes(readings); };
  const EstimatorOptions options{.population = 8, .rule = std::make_shared<RuleFrom>(twice)};
  REQUIRE_FALSE(is_unbiased(options));
  const auto own = diagnose(Estimator(*problem.mlp, options), problem.objective());
  const auto plain = diagnose(Estimator(*problem.mlp, {.population = 8, .reduced_draw = false}),
                              problem.objective());
  REQUIRE_THAT(own.gain.value, WithinRel(2 * plain.gain.value, 1e-10));
  REQUIRE_THAT(own.variance.value, WithinRel(4 * plain.variance.value, 1e-10));
  REQUIRE_FALSE(own.predicted_variance);
}

TEST_CASE("Coefficients that are not finite count as zero", "[own]") {
  // Equal losses have no spread, so standardising them divides zero by zero.
  const auto x = torch::ones(3);
  const EstimatorOptions options{
      .population = 2, .probe = Antithetic{}, .rule = std::make_shared<Standardised>()};
  const auto flat = [&] { return x.sum() * 0; };
  REQUIRE(Estimator({x}, options).estimate(flat).dense().equal(torch::zeros(3)));
  optim::LeanES({x}, 1.0, options).step(flat);
  REQUIRE(x.equal(torch::ones(3)));
}

TEST_CASE("A faulty rule is refused with the cause", "[own]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto refused = [&](const RuleFrom::Function& function, const char* cause,
                           EstimatorOptions options = {.population = 3}, RuleTraits traits = {}) {
    options.rule = std::make_shared<RuleFrom>(function, traits);
    REQUIRE_THROWS_WITH(problem.estimate(options), ContainsSubstring(cause));
  };
  refused([](const Readings& readings) { return readings.slopes().sum(); }, "slopes' shape, [3]");
  refused([](const Readings& readings) { return readings.losses(); }, "Use an ES probe");
  refused([](const Readings& readings) { return readings.curvature(); }, "needs_curvature");
  refused([](const Readings& readings) { return readings.slopes().sign(); }, "say that it averages",
          {}, {.averages = true});
  refused(mean_of_slopes, "RuleFrom takes no guess", {.guess = guess_named("bias", 0.1)});
  REQUIRE_THROWS_WITH(Rule(std::shared_ptr<Standardised>()), ContainsSubstring("null"));
  refused(mean_of_slopes, "Dual measures none", {}, {.min_losses = 1});
  refused(mean_of_slopes, "and no other", {.backend = Backend::kSimulated}, {.averages = true});
}

TEST_CASE("A rule that stops averaging is refused at that step", "[own]") {
  const auto x = torch::zeros(4);
  const auto clipped = [](const Readings& readings) { return readings.slopes().clamp(-1, 1); };
  Estimator estimator({x},
                      {.rule = std::make_shared<RuleFrom>(clipped, RuleTraits{.averages = true})});
  REQUIRE_NOTHROW(estimator.estimate([&] { return x.sum() / 100; }));
  REQUIRE_THROWS_WITH(estimator.estimate([&] { return x.sum() * 1e6; }),
                      ContainsSubstring("say that it averages"));
}

}  // namespace fwdgrad::testing
