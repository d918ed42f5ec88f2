#include "support/token_model.h"

namespace fwdgrad::testing {
namespace {

EstimatorOptions with_head_guess(GuessUse use) {
  return {.guess = std::make_shared<HeadBackpropGuess>(),
          .guess_use = use,
          .perturb = Perturb::kActivations};
}

}  // namespace

TEST_CASE("The residual guess gives each writer the gradient at the stream's end", "[guess]") {
  const TokenModel model;
  const std::vector trained{model.mixer_bias, model.mixer, model.inner, model.outer, model.gain};
  Estimator estimator(trained, with_head_guess(GuessAlone{}));
  int calls = 0;
  const bool by_token = GENERATE(true, false);
  const Objective loss = [&] {
    ++calls;
    return by_token ? model.losses() : model.losses().mean();
  };
  const auto estimate = estimator.estimate(loss);

  const auto offset = torch::zeros({3, 4, 8}, at::kDouble).requires_grad_();
  const auto at_end = backprop([&] { return model.losses(offset).mean(); }, {offset}).view({12, 8});
  const auto contexts = at::embedding(model.table, model.tokens).cumsum(1).flatten(0, 1);
  REQUIRE(relative_gap(estimate.gradients[0], at_end.sum(0)) < 1e-12);
  REQUIRE(relative_gap(estimate.gradients[1], contexts.t().mm(at_end)) < 1e-12);
  // Nothing but the head follows the last writer, so its guess is exact.
  REQUIRE(relative_gap(estimate.gradients[3].flatten(), model.gradient({model.outer})) < 1e-12);
  REQUIRE_FALSE(estimate.gradients[2].any().item<bool>());
  REQUIRE_FALSE(estimate.gradients[4].any().item<bool>());
  REQUIRE(relative_gap(estimate.loss, model.losses().mean()) < 1e-12);

  optim::LeanES lean(trained, 0.0, with_head_guess(GuessAlone{}));
  lean.descend(loss);  // The first step also finds where the stream ends, and audits the closure.
  calls = 0;
  lean.descend(loss);
  REQUIRE(calls == 1);
}

TEST_CASE("The residual guess runs no backward pass through a block", "[guess]") {
  torch::manual_seed(0);
  nn::Linear first(4, 4);
  nn::Linear second(4, 4);
  nn::Linear head(4, 2);
  nn::ModuleList all(first, second, head);
  const auto inputs = torch::randn({5, 4});
  bool blocks_have_graph = false;
  const Objective loss = [&] {
    auto stream = inputs + first(inputs);
    const auto branch = second(stream.tanh());
    blocks_have_graph = branch.requires_grad();
    stream += branch;
    return head(stream).relu_().square().mean();
  };
  const auto estimate = Estimator(*all, with_head_guess(GuessAlone{})).estimate(loss);
  REQUIRE_FALSE(blocks_have_graph);
  REQUIRE(relative_gap(estimate.gradients[4].flatten(), backprop(loss, {head->weight})) < 1e-5);
  REQUIRE(relative_gap(estimate.gradients[2].flatten(), backprop(loss, {second->weight})) < 1e-5);
}

TEST_CASE("The cross-entropy that is differentiated by hand agrees with LibTorch's", "[guess]") {
  const TokenModel model;
  model.labels[1][2] = kIgnoredLabel;
  const int64_t reduction = GENERATE(at::Reduction::None, at::Reduction::Mean, at::Reduction::Sum);
  const auto losses = [&] {
    return at::cross_entropy_loss(model.logits().mul_(2).flatten(0, 1), model.labels.flatten(), {},
                                  reduction);
  };
  const auto estimate = Estimator({model.outer}, with_head_guess(GuessAlone{})).estimate(losses);
  REQUIRE(relative_gap(estimate.loss, losses().mean()) < 1e-12);
  REQUIRE(relative_gap(estimate.dense(), backprop([&] { return losses().mean(); }, {model.outer})) <
          1e-12);
}

TEST_CASE("As a control variate, the residual guess leaves no noise where it is exact", "[guess]") {
  const TokenModel model;
  auto options = with_head_guess(GENERATE(GuessUse(ControlVariate{}), GuessUse(AlongGuess{})));
  options.credit = GENERATE(Credit(ExampleCredit{}), Credit(OwnCredit{}));
  const auto estimate = Estimator({model.outer}, options).estimate(model.by_token());
  REQUIRE(relative_gap(estimate.dense(), model.gradient({model.outer})) < 1e-10);
}

TEST_CASE("The residual guess says what a model lacks", "[guess]") {
  const TokenModel model;
  const Classifier perceptron({4, 4, 2}, 3);
  const auto options = with_head_guess(GuessAlone{});
  REQUIRE_THROWS_WITH(perceptron.estimate(options), ContainsSubstring("no residual stream"));
  REQUIRE_THROWS_WITH(Estimator({model.inner, model.table}, options).estimate(model.by_token()),
                      ContainsSubstring("no trainable linear layer writes"));
  REQUIRE_THROWS_WITH(
      Estimator({model.outer}, options).estimate([&] { return model.losses().detach(); }),
      ContainsSubstring("has no gradient"));
}

}  // namespace fwdgrad::testing
