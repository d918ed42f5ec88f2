#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

/// So many directions that their span is everything, and `Projection` gives the gradient itself.
EstimatorOptions spanning_activations(int64_t population, Perturb perturb = Perturb::kActivations) {
  return {.population = population, .rule = Projection{}, .perturb = perturb};
}

struct Images {
  nn::Sequential net;
  at::Tensor inputs = torch::randn({3, 2, 4, 4}, at::kDouble);
  at::Tensor labels = torch::tensor({0, 1, 1});

  explicit Images(nn::Sequential layers) : net(std::move(layers)) { net->to(at::kDouble); }

  [[nodiscard]] Objective objective() const {
    return Objective::cross_entropy([net = net, x = inputs]() mutable { return net->forward(x); },
                                    labels);
  }
  [[nodiscard]] at::Tensor gradient() const { return backprop(objective(), net->parameters()); }
};

}  // namespace

TEST_CASE("Directions that span the activations give backprop's gradient", "[activations]") {
  const auto activation = GENERATE(Activation::kRelu, Activation::kTanh, Activation::kGelu);
  const auto sizes = GENERATE(std::vector<int64_t>{5, 3}, std::vector<int64_t>{5, 7, 3},
                              std::vector<int64_t>{5, 4, 6, 5, 2});
  auto options = spanning_activations(24, GENERATE(Perturb::kActivations, Perturb::kRange));
  const bool es = GENERATE(false, true);
  options.probe = es ? Probe(Antithetic{.sigma = 1e-6}) : Dual{};
  CAPTURE(activation, sizes, options.perturb, es);
  const Classifier problem(sizes, 6, activation);

  const auto estimate = problem.estimate(options);
  REQUIRE(estimate.per_example);
  REQUIRE(estimate.slopes.sizes() == at::IntArrayRef{6, 24});
  REQUIRE(relative_gap(estimate.loss, problem.objective()()) < 1e-10);
  REQUIRE(relative_gap(estimate.dense(), backprop(problem.objective(), problem.mlp->parameters())) <
          (es ? 1e-7 : 1e-10));
}

TEST_CASE("The next layer's range needs only as many directions as that layer has units",
          "[activations]") {
  const Classifier problem({5, 40, 3}, 6);
  const auto gap = [&](int64_t population) {
    return relative_gap(problem
                            .estimate({.population = population,
                                       .distribution = Distribution::kOrthogonal,
                                       .perturb = Perturb::kRange})
                            .dense(),
                        backprop(problem.objective(), problem.mlp->parameters()));
  };
  REQUIRE(gap(3 + 3) < 1e-10);
  REQUIRE(gap(5) > 1e-2);
}

TEST_CASE("Both backends perturb an Mlp's activations alike", "[activations]") {
  const Classifier problem({5, 7, 4, 3}, 6, GENERATE(Activation::kRelu, Activation::kElu));
  EstimatorOptions options{.population = 5,
                           .probe = probe_number(GENERATE(range(0, 4))),
                           .batched = GENERATE(true, false),
                           .chunk_size = 2,
                           .perturb = Perturb::kActivations};
  const auto fused = problem.estimate(options);
  options.backend = Backend::kTorch;
  const auto general = problem.estimate(options);
  REQUIRE(fused.backend == Backend::kFused);
  REQUIRE(general.looped() == !options.batched);
  require_same_estimate(fused, general, 1e-10);
}

TEST_CASE("An inactive ReLU gets no gradient, even from a step that wakes it", "[activations]") {
  const Classifier problem({5, 7, 3}, 1);
  const auto weights = problem.mlp->parameters();
  const auto active = torch::linear(problem.inputs, weights[0], weights[1])[0] > 0;
  REQUIRE_FALSE(active.all().item<bool>());
  const auto estimate = problem.estimate({.population = 4,
                                          .probe = Antithetic{.sigma = 3},
                                          .backend = GENERATE(Backend::kFused, Backend::kTorch),
                                          .perturb = Perturb::kActivations});
  REQUIRE(estimate.gradients[1].ne(0).equal(active));
}

TEST_CASE("Activation noise has its stated mean and variance", "[activations]") {
  const auto perturb = GENERATE(Perturb::kActivations, Perturb::kRange, Perturb::kTranspose);
  const bool es = GENERATE(false, true);
  CAPTURE(perturb, es);
  const Classifier problem({5, 8, 4, 3}, 4);
  const Estimator estimator(*problem.mlp, {.population = 2,
                                           .probe = es ? Probe(Antithetic{.sigma = 1e-5}) : Dual{},
                                           .perturb = perturb});
  require_law(diagnose(estimator, problem.objective(), {.samples = 1000}),
              is_unbiased(estimator.options()));
}

TEST_CASE("One layer and one example have the variance (q + 1) / S", "[activations]") {
  const Classifier problem({20, 3}, 1);
  const Estimator estimator(*problem.mlp, {.population = 2, .perturb = Perturb::kActivations});
  REQUIRE_THAT(
      diagnose(estimator, problem.objective(), {.samples = 10}).predicted_variance.value_or(0),
      WithinRel((3 + 1) / 2.0, 1e-10));
}

TEST_CASE("W-transpose has the mean C delta", "[activations]") {
  const Classifier problem({5, 7, 3}, 4, Activation::kTanh);
  const auto weights = problem.mlp->parameters();
  const auto z = torch::linear(problem.inputs, weights[0], weights[1]);
  const auto loss =
      torch::cross_entropy_loss(torch::linear(z.tanh(), weights[2], weights[3]), problem.labels);
  const auto delta = torch::autograd::grad({loss}, {z})[0];
  const auto mask = 1 - z.tanh().square();
  const auto shaped = mask * (mask * delta).mm(weights[2].t()).mm(weights[2]);

  const auto estimate = problem.estimate(spanning_activations(9, Perturb::kTranspose));
  REQUIRE(relative_gap(estimate.gradients[0], shaped.t().mm(problem.inputs)) < 1e-10);
}

TEST_CASE("A user's own convolutions and linear layers give backprop's gradient", "[activations]") {
  torch::manual_seed(1);
  const auto convolution =
      GENERATE(nn::Conv2dOptions(2, 2, 3).padding(1),
               nn::Conv2dOptions(2, 4, {2, 3}).stride({2, 1}).groups(2).bias(false),
               nn::Conv2dOptions(2, 2, 3).dilation(2).padding(torch::kSame),
               nn::Conv2dOptions(2, 2, 3).padding(1).padding_mode(torch::kReflect));
  // The first linear layer sees four dimensions, and runs twice.
  const nn::Linear twice(2, 2);
  const Images model(nn::Sequential(nn::Conv2d(convolution),
                                    nn::ReLU(nn::ReLUOptions(GENERATE(false, true))),
                                    nn::AdaptiveAvgPool2d(2), twice, nn::Tanh(), twice,
                                    nn::Flatten(), nn::Linear(4 * convolution.out_channels(), 2)));
  const auto estimate = Estimator(*model.net, spanning_activations(70)).estimate(model.objective());
  CAPTURE(estimate.loop_reason);
  REQUIRE(estimate.per_example);
  REQUIRE_FALSE(estimate.looped());
  REQUIRE(relative_gap(estimate.dense(),
                       backprop(model.objective(), detail::distinct(model.net->parameters()))) <
          1e-9);
}

TEST_CASE("Examples that interact share one slope, and stay unbiased", "[activations]") {
  torch::manual_seed(1);
  const Images model(nn::Sequential(nn::Flatten(), nn::Linear(32, 3),
                                    nn::BatchNorm1d(nn::BatchNorm1dOptions(3).affine(false)),
                                    nn::Linear(3, 2)));
  const auto estimate = Estimator(*model.net, spanning_activations(20)).estimate(model.objective());
  REQUIRE_FALSE(estimate.per_example);
  REQUIRE(model.net->named_buffers()["2.num_batches_tracked"].item<int64_t>() == 1);
  REQUIRE(relative_gap(estimate.dense(), model.gradient()) < 1e-9);
}

TEST_CASE("A closure may return each example's loss, or their mean", "[activations]") {
  torch::manual_seed(1);
  Images model(nn::Sequential(nn::Flatten(), nn::Linear(32, 3), nn::Tanh(), nn::Linear(3, 2)));
  const bool each = GENERATE(true, false);
  const auto estimate = Estimator(*model.net, spanning_activations(20)).estimate([&] {
    return torch::cross_entropy_loss(model.net->forward(model.inputs), model.labels, {},
                                     each ? at::Reduction::None : at::Reduction::Mean);
  });
  REQUIRE(estimate.per_example == each);
  REQUIRE(relative_gap(estimate.dense(), model.gradient()) < 1e-9);
}

TEST_CASE("Parameters outside layers get noise of their own, and no bias", "[activations]") {
  torch::manual_seed(1);
  Images model(nn::Sequential(nn::Flatten(), nn::Linear(32, 3),
                              nn::LayerNorm(nn::LayerNormOptions({3})), nn::Linear(3, 2)));
  const Objective penalised = [&] {
    return torch::cross_entropy_loss(model.net->forward(model.inputs), model.labels, {},
                                     at::Reduction::None) +
           model.net->parameters()[4].square().sum();
  };
  Estimator estimator(*model.net, {.population = 100, .perturb = Perturb::kActivations});
  std::vector<at::Tensor> samples(60);
  std::ranges::generate(samples, [&] { return estimator.estimate(penalised).dense(); });
  // The worst of 113 t-scores passes 5 about once in 1,600 times.
  REQUIRE(worst_z_score(torch::stack(samples),
                        backprop([&] { return penalised().mean(); }, model.net->parameters())) < 5);
}

TEST_CASE("An example that fails adds nothing, and the others count", "[activations]") {
  Classifier problem({5, 7, 3}, 4);
  const auto others =
      backprop(problem.mlp->cross_entropy(problem.inputs.slice(0, 1), problem.labels.slice(0, 1)),
               problem.mlp->parameters());
  problem.inputs[0][0] = std::nan("");
  auto options = spanning_activations(12);
  options.backend = GENERATE(Backend::kFused, Backend::kTorch);
  const auto estimate = problem.estimate(options);
  REQUIRE(estimate.failures() == 12);
  REQUIRE(relative_gap(estimate.dense(), others * 3 / 4) < 1e-10);
}

TEST_CASE("The learned synthetic gradient converges from slopes alone", "[activations][guess]") {
  const auto features = GENERATE(SyntheticFeatures::kOutputError, SyntheticFeatures::kActivations);
  const auto backend = GENERATE(Backend::kFused, Backend::kTorch);
  CAPTURE(features, backend);
  const Classifier problem({5, 8, 3}, 6);
  Estimator estimator(*problem.mlp,
                      {.population = 4,
                       .backend = backend,
                       .guess = std::make_shared<LearnedSyntheticGuess>(
                           LearnedSyntheticGuessOptions{.features = features, .beta = 1}),
                       .perturb = Perturb::kActivations});
  const auto variance = [&] { return diagnose(estimator, problem.objective()).variance.value; };
  const double before = variance();
  for (int step = 0; step < 300; ++step) {
    estimator.estimate(problem.objective());
    if (step == 5 && backend == Backend::kFused) {
      require_law(diagnose(estimator, problem.objective(), {.samples = 500}));
    }
  }
  REQUIRE(variance() < 0.05 * before);
}

TEST_CASE("BFG trains along the learned synthetic gradient", "[activations][bfg]") {
  const Classifier problem({5, 8, 3}, 6);
  optim::BFG bfg(*problem.mlp, 0.3,
                 {.population = 2,
                  .guess = std::make_shared<LearnedSyntheticGuess>(),
                  .perturb = Perturb::kActivations});
  const auto first = bfg.step(problem.objective()).item<double>();
  for (int step = 0; step < 200; ++step) {
    bfg.step(problem.objective());
  }
  REQUIRE(problem.objective()().item<double>() < 0.1 * first);
}

TEST_CASE("Activations that cannot be perturbed are refused with the reason", "[activations]") {
  const Classifier problem({5, 3}, 4);
  const auto x = torch::ones({3});
  const auto on_x = [&](const EstimatorOptions& options) {
    Estimator({x}, options).estimate([&] { return x.sum(); });
  };
  REQUIRE_THROWS_WITH(on_x({.perturb = Perturb::kActivations}),
                      ContainsSubstring("no trainable nn::Linear"));
  REQUIRE_THROWS_WITH(on_x({.perturb = Perturb::kRange}), ContainsSubstring("hides the layers"));
  REQUIRE_THROWS_WITH(on_x({.guess = std::make_shared<LearnedSyntheticGuess>()}),
                      ContainsSubstring("kActivations"));
  REQUIRE_THROWS_WITH(Estimator(*problem.mlp, {.perturb = Perturb::kActivations}).estimate([&] {
    return problem.mlp->forward(problem.inputs);
  }),
                      ContainsSubstring("[4, 3]"));
}

}  // namespace fwdgrad::testing
