#include "support/guesses.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("diagnose finds each distribution's variance constant", "[diagnose]") {
  const auto distribution = GENERATE(from_range(kDistributions));
  const Classifier problem({3, 3}, 4);
  const auto diagnosis =
      diagnose(Estimator(*problem.mlp, {.population = 4, .distribution = distribution}),
               problem.objective(), {.samples = 1000});
  REQUIRE_THAT(diagnosis.predicted_variance.value_or(0),
               WithinRel(theory::variance_constant(
                             {.distribution = distribution, .dimension = 12, .population = 4}),
                         1e-10));
  require_law(diagnosis);
}

TEST_CASE("diagnose reads the bias and the angle of a fixed guess exactly", "[diagnose]") {
  const auto x = torch::tensor({2.0, 0.0}, at::kDouble);
  const Estimator estimator(
      {x}, {.guess = fixed_guess(torch::tensor({3.0, 4.0})), .guess_use = GuessAlone{}});
  const auto diagnosis = diagnose(estimator, [&] { return x.square().sum() / 2; });
  REQUIRE_THAT(diagnosis.gradient_norm, WithinAbs(2, 1e-12));
  REQUIRE_THAT(diagnosis.gain.value, WithinAbs(1.5, 1e-12));
  REQUIRE_THAT(diagnosis.squared_bias.value, WithinAbs(17.0 / 4, 1e-12));
  REQUIRE_THAT(diagnosis.cosine.value, WithinAbs(0.6, 1e-12));
  REQUIRE_THAT(diagnosis.variance.value, WithinAbs(0, 1e-12));
  REQUIRE(diagnosis.predicted_variance == 0);
}

TEST_CASE("diagnose compares under one dropout mask", "[diagnose]") {
  const auto x = torch::ones({16}, at::kDouble);
  torch::manual_seed(1);
  const auto diagnosis =
      diagnose(Estimator({x}, {.population = 16, .distribution = Distribution::kOrthogonal}),
               [&] { return torch::dropout(x, 0.5, /*train=*/true).sum(); }, {.samples = 10});
  REQUIRE_THAT(diagnosis.cosine.value, WithinAbs(1, 1e-10));
}

TEST_CASE("A run is the same with and without diagnose", "[diagnose]") {
  const auto name = GENERATE(as<std::string>(), "norms", "dropout");
  const auto run = [&](bool diagnosed) {
    const auto model = stock_model(name);
    const Objective loss = [&] { return model.output().sin().sum(); };
    Estimator estimator(*model.module, {.population = 2, .guess = guess_named("bias", 0.1)});
    estimator.estimate(loss);
    if (diagnosed) {
      diagnose(estimator, loss, {.samples = 10});
    }
    auto state = model.module->buffers();
    state.push_back(estimator.estimate(loss).dense());
    return flat_copy(state);
  };
  REQUIRE(run(true).equal(run(false)));
}

TEST_CASE("diagnose refuses too few samples, and a gradient of zero", "[diagnose]") {
  const auto x = torch::zeros({2});
  const Objective loss = [&] { return x.square().sum(); };
  REQUIRE_THROWS_WITH(diagnose(Estimator({x}), loss, {.samples = 9}),
                      ContainsSubstring("at least 10"));
  REQUIRE_THROWS_WITH(diagnose(Estimator({x}), loss), ContainsSubstring("length is 0"));
}

TEST_CASE("diagnose takes any function that returns an estimate", "[diagnose]") {
  const Classifier problem({4, 5, 3}, 6);
  const auto parameters = problem.mlp->parameters();
  const auto objective = problem.objective();
  const auto exact = [&] { return torch::autograd::grad({objective()}, parameters); };
  const auto of_exact = diagnose(exact, parameters, objective);
  REQUIRE_THAT(of_exact.gain.value, WithinRel(1, 1e-12));
  REQUIRE(of_exact.variance.value < 1e-12);
  const auto halved = diagnose([&] { return flat_copy(exact()) / 2; }, parameters, objective);
  REQUIRE_THAT(halved.squared_bias.value, WithinRel(0.25, 1e-10));
  REQUIRE_FALSE(halved.predicted_variance);

  Estimator estimator(*problem.mlp, {.population = 4});
  auto of_fg = diagnose([&] { return estimator.estimate(objective); }, parameters, objective,
                        {.samples = 1000});
  of_fg.predicted_variance = (43 + 1) / 4.0;
  require_law(of_fg);
}

TEST_CASE("diagnose refuses a function that it cannot compare", "[diagnose]") {
  const auto x = torch::ones(3);
  const auto loss = [&] { return x.square().sum(); };
  REQUIRE_THROWS_WITH(diagnose([] { return torch::ones(2); }, {x}, loss),
                      ContainsSubstring("shape [3]"));
  REQUIRE_THROWS_WITH(diagnose([] { return at::Tensor(); }, {x}, loss),
                      ContainsSubstring("returned none"));
  const auto matrix = torch::ones({2, 3});
  REQUIRE_THROWS_WITH(diagnose([&] { return matrix.t(); }, {matrix}, [&] { return matrix.sum(); }),
                      ContainsSubstring("shape [2, 3]"));
  REQUIRE_THROWS_WITH(diagnose([&] { return 2 * x; }, {x}, [&] { return x.square(); }),
                      ContainsSubstring("Take the mean"));
  REQUIRE_THROWS_WITH(
      diagnose([&] { return 2 * x; }, {x}, [&] { return torch::dropout(x, 0.1, true).sum(); }),
      ContainsSubstring("draws random numbers"));
  REQUIRE_THROWS_WITH(diagnose([&] { return x.mul_(0.9); }, {x}, loss), ContainsSubstring("moved"));
  REQUIRE(x.equal(torch::ones(3)));
}

TEST_CASE("diagnose undoes the rounding of a function that perturbs in place", "[diagnose]") {
  torch::manual_seed(0);
  const auto x = torch::randn(50).to(GENERATE(at::kFloat, at::kBFloat16));
  const auto start = x.clone();
  const auto loss = [&] { return x.to(at::kFloat).square().sum(); };
  const auto in_place = [&] {
    const auto z = torch::randn_like(x);
    x.add_(z, 0.1);
    const auto ahead = loss();
    x.sub_(z, 0.2);
    const auto slope = (ahead - loss()) / 0.2;
    x.add_(z, 0.1);
    return slope * z;
  };
  const auto found = diagnose(in_place, {x}, loss, {.samples = 400});
  REQUIRE_THAT(found.gain.value, WithinAbs(1, 5 * found.gain.standard_error));
  REQUIRE(x.equal(start));
}

}  // namespace fwdgrad::testing
