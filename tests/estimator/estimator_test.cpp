#include <future>
#include <limits>

#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("FG's slopes are backprop's gradient along each direction", "[estimator]") {
  const auto activation =
      GENERATE(Activation::kRelu, Activation::kElu, Activation::kTanh, Activation::kGelu);
  const auto distribution = GENERATE(from_range(kDistributions));
  const auto backend = GENERATE(Backend::kTorch, Backend::kFused);
  CAPTURE(activation, distribution, backend);
  const Classifier problem({6, 5, 4, 3}, 9, activation);
  Estimator estimator(*problem.mlp,
                      {.population = 7, .distribution = distribution, .backend = backend});
  const auto directions = estimator.directions();
  const auto slopes = directions->project(backprop(problem.objective(), problem.mlp->parameters()));

  const auto estimate = estimator.estimate(problem.objective());
  REQUIRE(estimate.backend == backend);
  REQUIRE_FALSE(estimate.looped());
  REQUIRE_FALSE(estimate.dense().requires_grad());
  REQUIRE(relative_gap(estimate.slopes, slopes) < 1e-12);
  REQUIRE(relative_gap(estimate.dense(), directions->combine(slopes) / 7) < 1e-12);
  REQUIRE(relative_gap(estimate.loss, problem.objective()()) < 1e-14);
}

TEST_CASE("Antithetic ES equals FG on a quadratic at any sigma", "[estimator][eq16]") {
  const double sigma = GENERATE(1e-3, 1.0, 1e3);
  const auto distribution = GENERATE(from_range(kDistributions));
  CAPTURE(sigma, distribution);
  torch::manual_seed(0);
  const auto quadratic = Quadratic::dense(torch::linspace(-1, 2, 8, at::kDouble),
                                          torch::randn({8, 8}), torch::randn({8}));
  const auto estimate = [&](Probe probe) {
    return Estimator(*quadratic, {.population = 4, .probe = probe, .distribution = distribution})
        .estimate([&] { return quadratic->forward(); });
  };
  // Equal seeds give equal directions, so only cancellation is left: about 1e-12 at the extremes.
  REQUIRE(relative_gap(estimate(Antithetic{.sigma = sigma}).dense(), estimate(Dual{}).dense()) <
          1e-10);
}

TEST_CASE("One-sided and plain ES add the terms of Eq. 15 to the slope", "[estimator][eq15]") {
  const auto x = torch::linspace(-1, 2, 8, at::kDouble);
  const auto loss = [&] { return 0.5 * x.square().sum(); };
  Estimator one_sided({x}, {.population = 5, .probe = OneSided{.sigma = 0.3}});
  Estimator plain({x}, {.population = 5, .probe = Plain{.sigma = 0.3}});
  const auto e = plain.directions()->dense();
  const auto slopes = e.mv(x) + (0.3 / 2) * e.square().sum(1);

  REQUIRE(relative_gap(one_sided.estimate(loss).slopes, slopes) < 1e-13);
  REQUIRE(relative_gap(plain.estimate(loss).slopes, slopes + loss() / 0.3) < 1e-13);
}

TEST_CASE("A full orthogonal frame gives the exact gradient", "[estimator]") {
  const auto x = torch::tensor({1.0, 2.0, 3.0}, at::kDouble);
  const at::NoGradGuard no_grad;
  Estimator({x}, {.population = 3, .distribution = Distribution::kOrthogonal}).backward([&] {
    return x.square().sum();
  });
  REQUIRE(relative_gap(x.grad(), 2 * x) < 1e-14);
}

TEST_CASE("backward adds to .grad, and estimate leaves it alone", "[estimator]") {
  const Classifier problem({6, 5, 3}, 4);
  const auto parameters = problem.mlp->parameters();
  Estimator estimator(*problem.mlp, {.population = 3});
  const auto unused = estimator.estimate(problem.objective());
  REQUIRE_FALSE(parameters[0].grad().defined());

  const auto first = estimator.backward(problem.objective());
  const auto second = estimator.backward(problem.objective());
  REQUIRE_FALSE(first.slopes.equal(second.slopes));
  for (size_t i = 0; i < parameters.size(); ++i) {
    REQUIRE(parameters[i].grad().equal(first.gradients[i] + second.gradients[i]));
  }
  REQUIRE(estimator.step() == 3);
  estimator.set_step(0);
  REQUIRE(estimator.estimate(problem.objective()).dense().equal(unused.dense()));
}

TEST_CASE("A shared weight counts once, and a frozen one gets no gradient", "[estimator]") {
  nn::Linear layer(3, 3);
  layer->to(at::kDouble);
  layer->bias.set_requires_grad(false);
  nn::Sequential net(layer, nn::Tanh(), layer);
  const auto loss = [&] { return net->forward(torch::ones({2, 3}, at::kDouble)).square().sum(); };
  const EstimatorOptions exact{.population = 9, .distribution = Distribution::kOrthogonal};
  auto estimator =
      GENERATE(true, false) ? Estimator(*net, exact) : Estimator(net->parameters(), exact);

  estimator.backward(loss);
  REQUIRE(relative_gap(layer->weight.grad().flatten(), backprop(loss, {layer->weight})) < 1e-13);
  REQUIRE_FALSE(layer->bias.grad().defined());
}

TEST_CASE("Members that fail are counted and left out", "[estimator]") {
  const auto x = torch::zeros({4}, at::kDouble);
  Estimator estimator({x}, {.population = 8, .probe = Plain{.sigma = 1}});
  const auto e = estimator.directions()->dense();
  const auto kept = e.index({e.select(1, 0) > 0});
  REQUIRE((kept.size(0) > 0 && kept.size(0) < 8));

  const auto some = estimator.estimate([&] { return x[0].log(); });
  REQUIRE(some.failures() == 8 - kept.size(0));
  REQUIRE(relative_gap(some.dense(), (kept * kept.slice(1, 0, 1).log()).mean(0)) < 1e-14);

  const auto all = estimator.estimate([&] { return x.sum() / 0; });
  REQUIRE(all.failures() == 8);
  REQUIRE(all.dense().equal(x));
}

TEST_CASE("A sigma lost to rounding shows as zero slopes", "[estimator]") {
  const Classifier problem({6, 5, 3}, 4, Activation::kRelu, at::kFloat);
  const auto backend = GENERATE(Backend::kTorch, Backend::kFused);
  const auto zeros = [&](double sigma) {
    return problem.estimate({.population = 6, .probe = Antithetic{sigma}, .backend = backend})
        .zero_slopes();
  };
  REQUIRE(zeros(1e-14) == 6);
  REQUIRE(zeros(1e-2) == 0);
}

TEST_CASE("The chunk size changes an estimate only by rounding", "[estimator]") {
  const Classifier problem({6, 5, 3}, 4);
  EstimatorOptions options{.population = 7,
                           .probe = probe_number(GENERATE(range(0, 4))),
                           .distribution = Distribution::kSphere,
                           .backend = GENERATE(Backend::kTorch, Backend::kFused)};
  const auto whole = problem.estimate(options);
  options.chunk_size = GENERATE(1, 3, 100);
  require_same_estimate(problem.estimate(options), whole, 1e-12);
}

TEST_CASE("Estimators on two threads give what they give alone", "[estimator]") {
  const Classifier first({6, 5, 3}, 4);
  const Classifier second({4, 7, 2}, 3);
  const auto run = [](const Classifier& problem) {
    Estimator estimator(*problem.mlp, {.population = 3, .backend = Backend::kTorch});
    std::vector<at::Tensor> slopes(30);
    std::ranges::generate(slopes, [&] { return estimator.estimate(problem.objective()).slopes; });
    return torch::cat(slopes);
  };
  auto elsewhere = std::async(std::launch::async, run, second);
  const auto here = run(first);
  const auto there = elsewhere.get();
  REQUIRE(relative_gap(here, run(first)) < 1e-14);
  REQUIRE(relative_gap(there, run(second)) < 1e-14);
}

TEST_CASE("Bad options are refused with the rule", "[estimator]") {
  const auto x = torch::ones({2});
  const double nan = std::numeric_limits<double>::quiet_NaN();
  REQUIRE_THROWS_WITH(Estimator({x}, {.population = 0}), ContainsSubstring("100000000, but is 0"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.chunk_size = -1}), ContainsSubstring("chunk_size"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.probe = Antithetic{0}}), ContainsSubstring("positive"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.probe = Plain{nan}}), ContainsSubstring("finite"));
  REQUIRE_THROWS_WITH(Estimator(*nn::ReLU()), ContainsSubstring("no parameters"));
  REQUIRE_THROWS_WITH(Estimator({x.to(at::kLong)}).directions(), ContainsSubstring("Long"));
}

TEST_CASE("A loss that cannot be probed is refused, and uses up no step", "[estimator]") {
  const auto x = torch::ones({2});
  Estimator estimator({x}, {.population = 2, .probe = probe_number(GENERATE(0, 1))});
  REQUIRE_THROWS_WITH(estimator.backward([&] { return 2 * x; }), ContainsSubstring("a scalar"));
  REQUIRE_THROWS_WITH(estimator.backward([] { return torch::ones({}); }),
                      ContainsSubstring("depends on no parameter"));
  {
    const c10::InferenceMode inference;
    REQUIRE_THROWS_WITH(estimator.backward([&] { return x.sum(); }),
                        ContainsSubstring("InferenceMode"));
  }
  REQUIRE(estimator.step() == 0);
  REQUIRE_FALSE(x.grad().defined());
}

TEST_CASE("The fused backend is the default wherever it applies", "[estimator]") {
  const Classifier problem({6, 5, 3}, 4);
  const auto closure = [&] { return problem.objective()(); };
  REQUIRE(problem.estimate({}).backend == Backend::kFused);
  REQUIRE(Estimator(*problem.mlp, {.population = 2}).estimate(closure).backend == Backend::kFused);
  REQUIRE_THROWS_WITH(
      Estimator(*problem.mlp, {.backend = Backend::kFused, .perturb = Perturb::kActivations})
          .estimate(closure),
      ContainsSubstring("a closure hides the layers"));
  REQUIRE_THROWS_WITH(Estimator({torch::ones({2})}).estimate(problem.objective()),
                      ContainsSubstring("is not in the Mlp"));

  problem.mlp->parameters()[1].set_requires_grad(false);
  REQUIRE(problem.estimate({}).backend == Backend::kTorch);
  REQUIRE_THROWS_WITH(problem.estimate({.backend = Backend::kFused}),
                      ContainsSubstring("not all of the Mlp's"));
}

}  // namespace fwdgrad::testing
