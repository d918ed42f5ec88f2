#include "fwdgrad/runtime/rounding.h"

#include <c10/util/ScopeExit.h>

#include "support/autocast.h"
#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("Rounding at random picks a neighbour, and keeps the mean", "[rounding]") {
  const auto dtype = GENERATE(at::kBFloat16, at::kHalf);
  const auto weights = torch::tensor({1.0, -1.0, 0.37, -300.0, 2e-3}).to(dtype);
  const double epsilon = detail::epsilon_of(dtype);
  const auto change = (weights.abs() * torch::tensor({0.3, 0.3, -0.1, 2.6, 0.0})).to(at::kFloat);
  // The 2^16 members run through every one of the numbers that decide, so the mean is exact.
  const auto rounded = detail::add_without_bias(weights, change.expand({1 << 16, 5}), epsilon,
                                                {.key = detail::Key{7}.fold(1)})
                           .to(at::kDouble);
  const auto exact = weights.to(at::kFloat).add(change, epsilon).to(at::kDouble);
  REQUIRE(rounded.mean(0).allclose(exact, 1e-12, 0));
  REQUIRE((rounded - exact).abs().le(epsilon * exact.abs()).all().item<bool>());

  const auto special = torch::tensor({INFINITY, -INFINITY, NAN, 0.0F}).to(dtype);
  REQUIRE(detail::add_without_bias(special, torch::zeros({9, 4}), 1, {})
              .allclose(special, 0, 0, /*equal_nan=*/true));
}

TEST_CASE("ES is unbiased in 16 bits at a sigma below their spacing, and says so", "[rounding]") {
  const auto gain = torch::ones({8}, at::kBFloat16);
  const auto small = torch::full({8}, 0.01, at::kBFloat16);
  const auto loss = [&] { return gain.to(at::kFloat).sum() + small.to(at::kFloat).sum(); };
  Estimator estimator({gain, small}, {.population = 4000, .probe = Antithetic{.sigma = 1e-3}});
  const auto noise = estimator.directions()->members(0, 4000)[0].to(at::kDouble);
  const Estimate estimate = estimator.estimate(loss);
  // Rounding to the nearest would give a mean of 0.23, which is 20 standard errors away.
  REQUIRE(worst_z_score(estimate.slopes * noise.mean(1), torch::ones({})) < 4);
  REQUIRE(estimate.unresolved() == std::vector<size_t>{0});
}

TEST_CASE("Every path rounds a 16-bit member alike", "[rounding]") {
  // More values than LeanES takes at a time.
  const auto x = torch::linspace(-2, 2, 200'000).to(GENERATE(at::kBFloat16, at::kHalf));
  const auto loss = [&] { return x.to(at::kDouble).sin().sum(); };
  EstimatorOptions options{.population = 3, .probe = Antithetic{.sigma = 1e-3}};
  const auto expected = Estimator({x}, options).estimate(loss).slopes;
  REQUIRE(relative_gap(optim::LeanES({x}, 0, options).descend(loss).slopes, expected) < 1e-9);
  const auto candidates = Estimator({x}, options).ask().dense().to(at::kDouble).sin().sum(1);
  REQUIRE(relative_gap((candidates[4] - candidates[5]) / 2e-3, expected[2]) < 1e-9);
  options.chunk_size = 2;
  options.batched = GENERATE(true, false);
  REQUIRE(relative_gap(Estimator({x}, options).estimate(loss).slopes, expected) < 1e-9);
}

TEST_CASE("LeanES keeps updates that are smaller than a 16-bit weight's spacing", "[rounding]") {
  // A constant loss leaves only weight decay, which takes 1e-4 from each weight in a step.
  const auto x = torch::ones({10'000}, at::kBFloat16);
  optim::LeanES es({x}, optim::LeanESOptions(0.01).weight_decay(0.01));
  for (int step = 0; step < 200; ++step) {
    es.step([&] { return x.sum() * 0; });
  }
  // The weights share their keys, so allow far more than the standard error, 1e-4, of independent
  // ones. With no updates the gap would be 0.02.
  REQUIRE_THAT(x.to(at::kDouble).mean().item<double>(), WithinAbs(std::pow(1 - 1e-4, 200), 2e-3));
}

TEST_CASE("An estimate names the parameters that sigma cannot move", "[rounding]") {
  const std::vector<at::Tensor> weights{torch::ones({2}), torch::full({2}, 1e6)};
  const auto unresolved = [&](const Probe& probe) {
    return Estimator(weights, {.probe = probe})
        .estimate([&] { return weights[0].sum() + weights[1].sum(); })
        .unresolved();
  };
  REQUIRE(unresolved(Dual{}).empty());
  REQUIRE(unresolved(Antithetic{.sigma = 0.1}).empty());
  REQUIRE(unresolved(Antithetic{.sigma = 1e-3}) == std::vector<size_t>{1});
  const Autocast autocast(at::kCPU);
  REQUIRE(unresolved(Antithetic{.sigma = 1e-3}) == std::vector<size_t>{0, 1});
}

TEST_CASE("Autocast reaches the loss, but serves it no stale weight", "[rounding]") {
  const auto w = torch::ones({1, 1}, at::requires_grad());
  const auto x = torch::ones({1, 1});
  const auto loss = [&] {
    const auto product = x.mm(w);
    REQUIRE(product.scalar_type() == at::kBFloat16);
    return product.to(at::kFloat).sum() + w.sum();
  };
  Estimator estimator({w}, {.population = 4,
                            .probe = GENERATE(Probe(Dual{}), Probe(Antithetic{.sigma = 0.25})),
                            .distribution = Distribution::kRademacher,
                            .batched = GENERATE(true, false)});
  const Autocast autocast(at::kCPU);
  loss();
  REQUIRE(estimator.estimate(loss).dense().item<float>() == 2);
  REQUIRE(at::autocast::is_autocast_enabled(at::kCPU));
  REQUIRE(at::autocast::is_autocast_cache_enabled());
}

TEST_CASE("FG takes a norm between frozen convolutions under autocast", "[rounding]") {
  torch::manual_seed(1);
  nn::Sequential net(nn::Conv2d(2, 3, 1), nn::BatchNorm2d(3), nn::Conv2d(3, 2, 1));
  const auto images = torch::randn({4, 2, 3, 3});
  const Autocast autocast(at::kCPU);
  const auto report = check(Estimator(net[1]->parameters()),
                            [&] { return net->forward(images).to(at::kFloat).square().mean(); });
  CAPTURE(report);
  REQUIRE(report.agrees());
}

TEST_CASE("Autocast does not reach the fused backend", "[rounding]") {
  const Classifier problem({30, 20, 3}, 8, Activation::kRelu, at::kFloat);
  EstimatorOptions options{.population = 12, .probe = probe_number(GENERATE(0, 1))};
  switch (GENERATE(0, 1, 2)) {
    case 0:
      options.distribution = Distribution::kOrthogonal;
      break;
    case 1:
      options.rank = 1;
      break;
    default:
      options.perturb = Perturb::kActivations;
  }
  const auto expected = problem.estimate(options).dense();
  const Autocast autocast(at::kCPU);
  REQUIRE(problem.estimate(options).dense().equal(expected));
}

TEST_CASE("ES runs without TF32, and FG with the caller's choice", "[rounding]") {
  const auto x = torch::ones({2});
  const bool dual = GENERATE(true, false);
  Estimator({x}, {.probe = probe_number(dual ? 0 : 1)}).estimate([&] {
    REQUIRE(at::NoTF32Guard::should_disable_tf32() == !dual);
    return x.sum();
  });
  REQUIRE_FALSE(at::NoTF32Guard::should_disable_tf32());
}

TEST_CASE("ES neither shows nor leaves a change to the caller's precision", "[rounding]") {
  using enum at::Float32Precision;
  auto& context = at::globalContext();
  const auto set_generic = [&](at::Float32Precision precision) {
    context.setFloat32Precision(at::Float32Backend::GENERIC, at::Float32Op::ALL, precision);
  };
  const auto of_products = [&] {
    return context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  };
  const auto restore = c10::make_scope_exit([&] { set_generic(NONE); });
  const auto x = torch::ones({2});
  set_generic(TF32);
  Estimator({x}, {.probe = Antithetic{.sigma = 1e-3}}).estimate([&] {
    REQUIRE(of_products() == TF32);
    REQUIRE(context.allowTF32CuDNN());  // It throws if the old and the new switches disagree.
    return x.dot(x);
  });
  set_generic(IEEE);
  REQUIRE(of_products() == IEEE);
}

}  // namespace fwdgrad::testing
