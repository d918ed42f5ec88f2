// Losses for each token, and which of their slopes weigh the noise at a token.
#include "support/token_model.h"

namespace fwdgrad::testing {

TEST_CASE("Each credit weighs a token's noise by the slopes that it names", "[credit]") {
  const auto [credit, discount] = GENERATE(table<Credit, double>(
      {{OwnCredit{}, 0}, {CausalCredit{.discount = 0.5}, 0.5}, {CausalCredit{}, 1}}));
  CAPTURE(discount);
  const TokenModel model;
  const auto slopes_under = [&](const Credit& chosen) {
    return Estimator({model.mixer}, {.perturb = Perturb::kActivations, .credit = chosen})
        .estimate(model.by_token());
  };
  const auto own = slopes_under(OwnCredit{}).slopes.view({3, 4});
  const auto distance = torch::arange(4).unsqueeze(1) - torch::arange(4);
  const auto weights = torch::pow(discount, distance.clamp_min(0).to(at::kDouble)).tril();
  const auto estimate = slopes_under(credit);
  REQUIRE(estimate.per_example);
  REQUIRE(relative_gap(estimate.slopes.view({3, 4}), own.mm(weights)) < 1e-12);
  REQUIRE(relative_gap(estimate.loss, model.losses().mean()) < 1e-12);
}

TEST_CASE("is_unbiased and diagnose agree about each credit", "[credit]") {
  const Credit credit = GENERATE(Credit(ExampleCredit{}), Credit(CausalCredit{}),
                                 Credit(CausalCredit{.discount = 0.3}), Credit(OwnCredit{}));
  CAPTURE(credit.index(), detail::discount_of(credit));
  const TokenModel model;
  const EstimatorOptions options{
      .population = 300, .perturb = Perturb::kActivations, .credit = credit};
  // The gain has noise on its values, and takes the slope of the mean loss under any credit.
  const auto found =
      diagnose(Estimator({model.mixer, model.mixer_bias, model.gain}, options), model.by_token());
  CAPTURE(found);
  REQUIRE((found.squared_bias.value < 5 * found.squared_bias.standard_error) ==
          is_unbiased(options));
}

TEST_CASE("A narrower credit has less variance", "[credit]") {
  const TokenModel model;
  const auto variance = [&](const Credit& credit) {
    const Estimator estimator(
        {model.mixer}, {.population = 20, .perturb = Perturb::kActivations, .credit = credit});
    return diagnose(estimator, model.by_token(), {.samples = 300}).variance;
  };
  const std::vector found{variance(ExampleCredit{}), variance(CausalCredit{}),
                          variance(OwnCredit{})};
  for (size_t i = 1; i < found.size(); ++i) {
    REQUIRE(found[i - 1].value - found[i].value >
            3 * std::hypot(found[i - 1].standard_error, found[i].standard_error));
  }
}

TEST_CASE("Own credit is exact for the layer that no later token reads", "[credit]") {
  const TokenModel model;
  Estimator estimator({model.outer}, {.population = 8,
                                      .distribution = Distribution::kOrthogonal,
                                      .perturb = Perturb::kActivations,
                                      .credit = OwnCredit{}});
  REQUIRE(relative_gap(estimator.estimate(model.by_token()).dense(),
                       model.gradient({model.outer})) < 1e-10);
}

TEST_CASE("Own credit gives examples their own slopes through BatchNorm", "[credit]") {
  torch::manual_seed(0);
  nn::Sequential net(nn::Linear(3, 4), nn::BatchNorm1d(nn::BatchNormOptions(4).affine(false)));
  const auto inputs = torch::randn({10, 3});
  const auto estimate =
      Estimator(*net, {.perturb = Perturb::kActivations, .credit = OwnCredit{}}).estimate([&] {
        return net->forward(inputs).sin().sum(1);
      });
  REQUIRE(estimate.per_example);
  REQUIRE(estimate.slopes.sizes() == at::IntArrayRef{10, 1});
}

TEST_CASE("A layer whose rows have the tokens first gets noise on its weight", "[credit]") {
  torch::manual_seed(0);
  const auto inputs = torch::randn({3, 4, 8}, at::kDouble);
  const std::vector weights{torch::randn({8, 8}, at::kDouble), torch::randn({8, 8}, at::kDouble)};
  const auto losses = [&] {
    const auto rows = at::linear(inputs, weights[0]).transpose(0, 1).flatten(0, 1);
    return at::linear(rows, weights[1]).view({4, 3, 8}).sin().mean(2).t();
  };
  const EstimatorOptions options{.perturb = Perturb::kActivations,
                                 .credit = GENERATE(Credit(OwnCredit{}), Credit(CausalCredit{}))};
  REQUIRE(Estimator(weights, options).estimate(losses).with_weight_noise == std::vector<size_t>{1});
  REQUIRE_THROWS_WITH(Estimator({weights[1]}, options).estimate(losses),
                      ContainsSubstring("the examples first"));
  REQUIRE_THROWS_WITH(Estimator({weights[0]}, options).estimate([&] { return losses().flatten(); }),
                      ContainsSubstring("[examples, tokens]"));
}

TEST_CASE("Labels for tokens leave the ignored ones out of the mean", "[credit]") {
  const TokenModel model;
  const auto labels = model.labels.clone();
  labels[1].slice(0, 2).fill_(kIgnoredLabel);
  const auto objective = Objective::cross_entropy([&] { return model.logits(); }, labels);
  const Objective reference = [&] {
    return nn::functional::cross_entropy(model.logits().flatten(0, 1), labels.flatten());
  };
  REQUIRE(relative_gap(objective(), reference()) < 1e-12);

  // 32 directions span the outputs of an example's four tokens.
  const auto [credit, population] =
      GENERATE(table<Credit, int64_t>({{ExampleCredit{}, 32}, {OwnCredit{}, 8}}));
  const auto estimate = Estimator({model.outer}, {.population = population,
                                                  .rule = Projection{},
                                                  .perturb = Perturb::kActivations,
                                                  .credit = credit})
                            .estimate(objective);
  REQUIRE(relative_gap(estimate.loss, reference()) < 1e-12);
  REQUIRE(relative_gap(estimate.dense(), backprop(reference, {model.outer})) < 1e-8);

  const auto none = torch::full_like(labels, kIgnoredLabel);
  REQUIRE(Objective::cross_entropy([&] { return model.logits(); }, none)().item<double>() == 0);
}

TEST_CASE("A credit that cannot be given is refused", "[credit]") {
  TokenModel model;
  Estimator causal(model.parameters, {.perturb = Perturb::kActivations, .credit = CausalCredit{}});
  REQUIRE_THROWS_WITH(causal.estimate([&] { return model.losses().mean(); }),
                      ContainsSubstring("which this credit needs"));
  REQUIRE_THROWS_WITH(causal.estimate([&] { return model.losses().slice(1, 0, 3); }),
                      ContainsSubstring("give it an ignored label"));
  REQUIRE_THROWS_WITH(causal.estimate([&] { return model.losses().cumsum(0); }),
                      ContainsSubstring("or another example's"));
  model.causal = false;
  REQUIRE_THROWS_WITH(causal.estimate(model.by_token()), ContainsSubstring("an earlier token's"));
  REQUIRE_THROWS_WITH(Estimator(model.parameters, {.credit = OwnCredit{}}),
                      ContainsSubstring("needs Perturb::kActivations"));
  REQUIRE_THROWS_WITH(
      is_unbiased({.perturb = Perturb::kActivations, .credit = CausalCredit{.discount = 1.5}}),
      ContainsSubstring("from 0 to 1"));
}

TEST_CASE("Whitening multiplies a gradient by the damped inverse of its inputs' products",
          "[activations]") {
  torch::manual_seed(0);
  const int64_t examples = GENERATE(3, 9);
  const auto inputs = torch::randn({examples, 5}, at::kDouble) + 2;
  const auto weight = torch::randn({2, 5}, at::kDouble);
  const auto gradient = [&](double whitening) {
    return Estimator({weight}, {.perturb = Perturb::kActivations, .whitening = whitening})
        .estimate([&] { return at::linear(inputs, weight).sin().sum(1); })
        .gradients[0];
  };
  const auto products = inputs.t().mm(inputs);
  const auto damped =
      torch::eye(5) + (products * 4 * std::min<int64_t>(examples, 5) / products.trace());
  REQUIRE(relative_gap(gradient(4).mm(damped), gradient(0)) < 1e-10);
  REQUIRE_FALSE(is_unbiased({.perturb = Perturb::kActivations, .whitening = 4}));
}

TEST_CASE("Whitening damps an outlying input by its squared length", "[activations]") {
  const auto inputs = torch::tensor({1.0, 1.0, 300.0}, at::kDouble).diag();
  const auto weight = torch::zeros({1, 3}, at::kDouble);
  const auto estimate = Estimator({weight}, {.distribution = Distribution::kRademacher,
                                             .perturb = Perturb::kActivations,
                                             .whitening = 1e-12})
                            .estimate([&] { return at::linear(inputs, weight).sum(1); });
  REQUIRE(relative_gap(3 * estimate.dense(), torch::tensor({1.0, 1.0, 0.03}, at::kDouble)) < 1e-9);
}

TEST_CASE("A normalised estimate has a root mean square of 1 in each tensor and problem",
          "[estimator]") {
  torch::manual_seed(0);
  const std::vector weights{torch::randn({2, 3}, at::kDouble), torch::randn({2, 4}, at::kDouble)};
  const auto scales = torch::tensor({100.0, 0.0}, at::kDouble);
  const auto estimate = [&](bool normalise) {
    return Estimator(weights, {.problem_dims = 1, .normalise = normalise}).estimate([&] {
      return (weights[0].sum(1) + weights[1].square().sum(1)) * scales;
    });
  };
  for (size_t i = 0; i < 2; ++i) {
    const auto plain = estimate(false).gradients[i][0];
    const auto normalised = estimate(true).gradients[i];
    REQUIRE(relative_gap(normalised[0], plain / plain.square().mean().sqrt()) < 1e-12);
    REQUIRE(normalised[1].eq(0).all().item<bool>());
  }
  REQUIRE_FALSE(is_unbiased({.normalise = true}));
}

}  // namespace fwdgrad::testing
