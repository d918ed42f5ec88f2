#include "support/guesses.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("A perfect guess leaves no variance, on any stock module", "[guess]") {
  const auto name = GENERATE(from_range(kStockModels));
  const auto use = GENERATE(GuessUse(ControlVariate{}), GuessAlone{}, AlongGuess{});
  const bool dual = GENERATE(true, false);
  CAPTURE(name, use.index(), dual);
  const auto model = stock_model(name);
  const auto estimate = Estimator(*model.module, {.population = 2,
                                                  .probe = dual ? Probe(Dual{}) : Antithetic{1e-6},
                                                  .guess = guess_named("synthetic", 1),
                                                  .guess_use = use})
                            .estimate(model.loss());
  REQUIRE(relative_gap(estimate.dense(), backprop(model.loss(), model.module->parameters())) <
          (dual ? 1e-11 : 1e-6));
}

TEST_CASE("The oracle and the probes share one dropout mask, and one update of buffers",
          "[guess]") {
  const auto use = GENERATE(GuessUse(ControlVariate{}), GuessAlone{}, AlongGuess{});
  const auto make = [] {
    torch::manual_seed(1);
    nn::Sequential net(nn::Linear(3, 8), nn::BatchNorm1d(8), nn::Dropout(0.5), nn::Linear(8, 1));
    net->to(at::kDouble);
    return net;
  };
  const auto inputs = torch::linspace(-1, 1, 15, at::kDouble).view({5, 3}).sin();
  auto plain = make();
  const auto expected =
      backprop([&] { return plain->forward(inputs).square().sum(); }, plain->parameters());
  auto net = make();
  const auto estimate =
      Estimator(*net, {.guess = guess_named("synthetic", 1), .guess_use = use}).estimate([&] {
        return net->forward(inputs).square().sum();
      });
  REQUIRE(relative_gap(estimate.dense(), expected) < 1e-12);
  REQUIRE(flat_copy(net->buffers()).equal(flat_copy(plain->buffers())));
}

TEST_CASE("A guess that the batch cannot see leaves no bias", "[guess]") {
  // With two examples of twelve inputs, most of a random guess lies outside their span.
  const Classifier problem({12, 3, 2}, 2, Activation::kTanh);
  REQUIRE(problem.estimate({.population = 20}).reduced_draw);
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  const auto m = torch::randn_like(g);
  Estimator estimator(*problem.mlp, {.population = 20, .guess = fixed_guess(m)});
  std::vector<at::Tensor> samples(2000);
  std::ranges::generate(samples, [&] { return estimator.estimate(problem.objective()).dense(); });
  const auto estimates = torch::stack(samples);
  REQUIRE(worst_z_score(estimates, g) < 4.5);
  REQUIRE(worst_z_score((estimates - g).square().sum(1), 48.0 / 20 * (g - m).square().sum()) < 4);
}

TEST_CASE("Along a guess, the estimate is the gradient's projection on it", "[guess]") {
  const double scale = GENERATE(1.0, 1e-200, 1e200);
  const auto backend = GENERATE(Backend::kFused, Backend::kTorch);
  const Classifier problem({6, 5, 3}, 4);
  const auto g = backprop(problem.objective(), problem.mlp->parameters());
  const auto m = torch::randn_like(g);
  const auto along = [&](const at::Tensor& guess) {
    return problem.estimate(
        {.backend = backend, .guess = fixed_guess(guess), .guess_use = AlongGuess{}});
  };
  REQUIRE(relative_gap(along(scale * m).dense(), m * m.dot(g) / m.dot(m)) < 1e-12);
  REQUIRE(along(m).slopes.numel() == 0);
  REQUIRE(relative_gap(along(m).guess_slope, m.dot(g) / m.square().mean().sqrt()) < 1e-12);
  REQUIRE(along(0 * m).dense().eq(0).all().item<bool>());
}

TEST_CASE("A guess that learns from slopes is taught under every use", "[guess]") {
  const auto x = torch::linspace(1, 2, 4, at::kDouble);
  const auto use = GENERATE(GuessUse(GuessAlone{}), AlongGuess{}, BestStepAlongGuess{.sigma = 1});
  Estimator estimator({x}, {.population = 4,
                            .distribution = Distribution::kOrthogonal,
                            .guess = guess_named("bias", 1),
                            .guess_use = use});
  const auto loss = [&] { return 0.5 * x.square().sum(); };
  REQUIRE(estimator.estimate(loss).dense().eq(0).all().item<bool>());
  REQUIRE(relative_gap(estimator.estimate(loss).dense(), x) < 1e-13);
}

TEST_CASE("The curvature-aware step lands on the lowest point along the guess", "[guess]") {
  const double sigma = GENERATE(1e-2, 1.0, 100.0);
  const bool dual = GENERATE(true, false);
  const double sign = GENERATE(1, -1);
  torch::manual_seed(0);
  const auto root = torch::randn({6, 6}, at::kDouble);
  const auto hessian = sign * root.mm(root.t());
  const auto quadratic = Quadratic::dense(root[0], hessian, root[1]);
  const auto m = root[2];
  const auto estimate = Estimator(*quadratic, {.probe = dual ? Probe(Dual{}) : Antithetic{sigma},
                                               .guess = fixed_guess(m),
                                               .guess_use = BestStepAlongGuess{sigma}})
                            .estimate([&] { return quadratic->forward(); });
  const auto curvature = m.dot(hessian.mv(m));
  REQUIRE(relative_gap(estimate.curvature, curvature / m.dot(m)) < 1e-10);
  if (sign > 0) {
    REQUIRE(relative_gap(estimate.dense(), m * m.dot(quadratic->gradient()) / curvature) < 1e-10);
  } else {
    REQUIRE(estimate.dense().eq(0).all().item<bool>());
  }
}

TEST_CASE("A control variate leaves failed members out of both its sums", "[guess]") {
  const auto x = torch::zeros({4}, at::kDouble);
  const auto m = torch::linspace(1, 2, 4, at::kDouble);
  Estimator estimator(
      {x}, {.population = 8, .probe = Plain{1}, .chunk_size = 3, .guess = fixed_guess(m)});
  const auto e = estimator.directions()->dense();
  const auto kept = e.index({e.select(1, 0) > 0});
  const auto expected = m + kept.t().mv(kept.select(1, 0).log() - kept.mv(m)) / kept.size(0);
  REQUIRE(relative_gap(estimator.estimate([&] { return x[0].log(); }).dense(), expected) < 1e-14);
  REQUIRE(estimator.estimate([&] { return x.sum() / 0; }).dense().equal(x));
}

TEST_CASE("A batch with a NaN moves nothing, and teaches the guess nothing", "[guess]") {
  const auto name = GENERATE(from_range(kGuesses));
  const auto use =
      GENERATE(GuessUse(ControlVariate{}), GuessAlone{}, AlongGuess{}, BestStepAlongGuess{});
  CAPTURE(name, use.index());
  const Classifier problem({6, 5, 3}, 4);
  const auto spoilt = problem.mlp->cross_entropy(problem.inputs * std::nan(""), problem.labels);
  const auto third_guess = [&](bool with_spoilt_batch) {
    Estimator estimator(*problem.mlp, {.guess = guess_named(name, 0.1), .guess_use = use});
    estimator.estimate(problem.objective());
    if (with_spoilt_batch) {
      const auto estimate = estimator.estimate(spoilt);
      REQUIRE(estimate.loss.isnan().item<bool>());
      REQUIRE(estimate.dense().eq(0).all().item<bool>());
    }
    return estimator.estimate(problem.objective()).guess;
  };
  REQUIRE(third_guess(true).equal(third_guess(false)));
}

TEST_CASE("A curvature lost to rounding is zero, and gives no step", "[guess]") {
  const auto x = torch::ones({10});
  const auto curvature = [&](double sigma) {
    return Estimator({x}, {.guess = fixed_guess(x), .guess_use = BestStepAlongGuess{sigma}})
        .estimate([&] { return 100 + 0.5 * x.square().sum(); })
        .curvature.item<double>();
  };
  REQUIRE(curvature(1e-3) == 0);
  REQUIRE_THAT(curvature(0.1), WithinAbs(1, 1e-3));
}

TEST_CASE("Uses that make no sense are refused", "[guess]") {
  const auto x = torch::ones({2});
  const auto guess = fixed_guess(x);
  REQUIRE_THROWS_WITH(Estimator({x}, {.guess_use = AlongGuess{}}), ContainsSubstring("no guess"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.probe = Plain{}, .guess = guess, .guess_use = AlongGuess{}}),
                      ContainsSubstring("only on average"));
  REQUIRE_THROWS_WITH(Estimator({x}, {.guess = guess, .guess_use = BestStepAlongGuess{0}}),
                      ContainsSubstring("positive"));
}

}  // namespace fwdgrad::testing
