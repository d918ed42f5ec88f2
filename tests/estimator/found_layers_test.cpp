// Activation perturbation on the layers that are called otherwise than `nn::Linear` calls them.
#include <map>

#include "support/guesses.h"
#include "support/layered_models.h"

namespace fwdgrad::testing {

TEST_CASE("Directions that span any layers' outputs give backprop's gradient", "[activations]") {
  const auto name = GENERATE(from_range(kModelsOfLayersAlone));
  CAPTURE(name);
  const auto model = layered_model(name);
  const auto estimate =
      Estimator(model.parameters,
                {.population = 1600, .rule = Projection{}, .perturb = Perturb::kActivations})
          .estimate(model.loss());
  REQUIRE(estimate.with_weight_noise.empty());
  REQUIRE(relative_gap(estimate.dense(), backprop(model.loss(), model.parameters)) < 1e-8);
}

namespace {

/// Like GPT-2: it adds positions to tokens, and its layer takes all tokens as rows of one matrix.
struct TinyLanguageModel {
  at::Tensor table = torch::randn({5, 3}, at::kDouble).requires_grad_();
  at::Tensor positions = torch::randn({3, 3}, at::kDouble).requires_grad_();
  at::Tensor gain = torch::randn({3}, at::kDouble).requires_grad_();
  at::Tensor weight = torch::randn({3, 2}, at::kDouble).requires_grad_();
  at::Tensor bias = torch::randn({2}, at::kDouble).requires_grad_();
  std::vector<at::Tensor> parameters{table, positions, gain, weight, bias};
  at::Tensor tokens = torch::randint(5, {3, 3}, at::kLong);
  int calls = 0;

  at::Tensor losses() {
    ++calls;
    const auto sum = at::embedding(table, tokens) + at::embedding(positions, torch::arange(3));
    const auto rows = at::layer_norm(sum, {3}, gain).flatten(0, 1);
    return at::addmm(bias, rows, weight).view({3, -1}).sin().sum(1);
  }
};

}  // namespace

TEST_CASE("Vectors and tables share the passes of the activations, without bias", "[activations]") {
  torch::manual_seed(0);
  TinyLanguageModel model;
  const Probe probe = GENERATE(Probe(Dual{}), Probe(Antithetic{.sigma = 1e-5}));
  Estimator estimator(model.parameters,
                      {.population = 100, .probe = probe, .perturb = Perturb::kActivations});
  const Objective losses = [&] { return model.losses(); };
  const auto first = estimator.estimate(losses);
  REQUIRE(first.per_example);
  REQUIRE(first.with_weight_noise == std::vector<size_t>{1, 2});

  // One call finds the layers and proves the examples independent, and one takes the members.
  model.calls = 0;
  std::vector<at::Tensor> samples(100);
  std::ranges::generate(samples, [&] { return estimator.estimate(losses).dense(); });
  REQUIRE(model.calls == (2 * 100) + 1);  // One more looks for hooks.
  // The worst of 35 t-scores passes 4.5 about once in 1,400 times.
  REQUIRE(worst_z_score(torch::stack(samples),
                        backprop([&] { return losses().mean(); }, model.parameters)) < 4.5);
}

TEST_CASE("With a guess, only the layers of nn::Linear and nn::Conv2d are perturbed",
          "[activations]") {
  const auto model = layered_model("tied weights");
  const auto guess = fixed_guess(torch::zeros({4, 60}, at::kDouble));
  const auto estimate =
      Estimator(model.parameters, {.guess = guess, .perturb = Perturb::kActivations}).estimate([&] {
        return model.losses();
      });
  REQUIRE(estimate.with_weight_noise == std::vector<size_t>{0});
}

TEST_CASE("A product that all examples share leaves them their own slopes", "[activations]") {
  torch::manual_seed(0);
  const auto inputs = torch::randn({4, 3}, at::kDouble);
  const auto prototypes = torch::randn({8, 5}, at::kDouble);
  const std::vector weights{torch::randn({2, 3}, at::kDouble), torch::randn({5, 2}, at::kDouble)};
  const Objective losses = [&] {
    return at::linear(inputs, weights[0]).mm(prototypes.mm(weights[1]).t()).square().mean(1);
  };
  Estimator estimator(weights, {.population = 8, .perturb = Perturb::kActivations});
  const Measured gain = diagnose(estimator, losses).gain;
  REQUIRE_THAT(gain.value, WithinAbs(1, 5 * gain.standard_error));
  const auto estimate = estimator.estimate(losses);
  REQUIRE(estimate.per_example);
  REQUIRE(estimate.with_weight_noise == std::vector<size_t>{1});
}

TEST_CASE("An expert whose rows depend on the noise gets noise on its weight", "[activations]") {
  torch::manual_seed(0);
  const auto inputs = torch::randn({20, 20});
  const std::vector weights{torch::randn({1, 20}).div(3), torch::randn({20, 2})};
  Estimator estimator(
      weights,
      {.population = 4, .probe = Antithetic{.sigma = 1}, .perturb = Perturb::kActivations});
  const auto estimate = estimator.estimate([&] {
    const auto gate = at::linear(inputs, weights[0]).squeeze(1);
    return gate.sum() + inputs.index({gate > 0}).mm(weights[1]).sum();
  });
  REQUIRE(estimate.with_weight_noise == std::vector<size_t>{1});
}

TEST_CASE("A layer whose outputs outnumber its weights gets noise on those", "[activations]") {
  torch::manual_seed(0);
  const int64_t tokens = GENERATE(2, 8, 32);
  CAPTURE(tokens);
  // As in LoRA, the first matrix has 16 inputs and the second has 2.
  const std::vector weights{torch::randn({2, 16}, at::kDouble).div(4).requires_grad_(),
                            torch::randn({16, 2}, at::kDouble).div(4).requires_grad_()};
  const auto inputs = torch::randn({4, tokens, 16}, at::kDouble);
  const auto losses = [&] {
    return (inputs + at::linear(at::linear(inputs, weights[0]), weights[1])).sin().mean({1, 2});
  };
  const Probe probe = GENERATE(Probe(Dual{}), Probe(Antithetic{.sigma = 1e-5}));
  Estimator estimator(weights,
                      {.population = 20, .probe = probe, .perturb = Perturb::kActivations});
  const auto estimate = estimator.estimate(losses);
  const std::map<int64_t, std::vector<size_t>> narrow{{2, {}}, {8, {1}}, {32, {0, 1}}};
  REQUIRE(estimate.with_weight_noise == narrow.at(tokens));
  REQUIRE(estimate.per_example == (tokens < 32));
  REQUIRE(estimate.shared_slope_reason.empty());

  const auto chosen = diagnose(estimator, losses, {.samples = 200});
  REQUIRE_THAT(chosen.gain.value, WithinAbs(1, 5 * chosen.gain.standard_error));
  REQUIRE_THAT(chosen.squared_bias.value, WithinAbs(0, 5 * chosen.squared_bias.standard_error));
  // Noise on all 64 weights has the variance (64 + 1) / 20.
  REQUIRE(chosen.variance.value < (65.0 / 20) + (5 * chosen.variance.standard_error));
}

TEST_CASE("Examples that begin to interact in a later step are found in that step",
          "[activations]") {
  torch::manual_seed(0);
  nn::Sequential net(nn::Linear(3, 4), nn::BatchNorm1d(nn::BatchNormOptions(4).affine(false)));
  const auto inputs = torch::randn({100, 3});
  Estimator estimator(*net, {.population = 2, .perturb = Perturb::kActivations});
  for (const bool training : {false, false, true, true, false}) {
    net->train(training);
    const auto estimate = estimator.estimate([&] { return net->forward(inputs).sin().sum(1); });
    REQUIRE(estimate.per_example == !training);
  }
}

}  // namespace fwdgrad::testing
