// LeanES on activations, against an Estimator with SGD.
#include "support/layered_models.h"
#include "support/token_model.h"

namespace fwdgrad::testing {
namespace {

/// Takes two steps each way from the same weights, and leaves them where the lean ones end.
void require_lean_as_plain(const std::vector<at::Tensor>& weights, const Objective& loss,
                           const EstimatorOptions& options) {
  const auto sgd_options = optim::SGDOptions(0.01).weight_decay(0.1);
  const auto start = flat_copy(weights).clone();
  Estimator estimator(weights, options);
  optim::SGD sgd(weights, sgd_options);
  Estimate expected;
  for (int step = 0; step < 2; ++step) {
    expected = estimator.backward(loss);
    sgd.step();
    sgd.zero_grad();
  }
  const auto change = flat_copy(weights) - start;
  const auto first_values = Layout::of(weights).split(start);
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i].detach().copy_(first_values[i]);
  }

  optim::LeanES lean(weights, sgd_options, options);
  lean.descend(loss);
  const auto found = lean.descend(loss);
  REQUIRE(relative_gap(flat_copy(weights) - start, change) < 1e-8);
  REQUIRE(relative_gap(found.loss, expected.loss) < 1e-10);
  REQUIRE(found.slopes.allclose(expected.slopes, 1e-7));
  REQUIRE(found.with_weight_noise == expected.with_weight_noise);
  REQUIRE(found.per_example == expected.per_example);
  REQUIRE_FALSE(weights[0].grad().defined());
}

}  // namespace

TEST_CASE("LeanES on tokens takes the step of an Estimator and SGD", "[optim][lean]") {
  const Credit credit = GENERATE(Credit(ExampleCredit{}), Credit(CausalCredit{}),
                                 Credit(CausalCredit{.discount = 0.5}), Credit(OwnCredit{}));
  const int probe = GENERATE(0, 1, 2);
  // A budget of one byte keeps no input, so that a last pass must meet them again.
  const int64_t budget = GENERATE(0, 1);
  CAPTURE(credit.index(), probe, budget);
  const TokenModel model;
  require_lean_as_plain(model.parameters, model.by_token(),
                        {.population = 3,
                         .probe = probe_number(probe),
                         .distribution = Distribution::kRademacher,
                         .memory_budget = budget,
                         .perturb = Perturb::kActivations,
                         .credit = credit,
                         .whitening = probe == 1 ? 2.0 : 0.0,
                         .normalise = probe != 2});
}

TEST_CASE("LeanES follows the residual guess as an Estimator and SGD do", "[optim][lean]") {
  const TokenModel model;
  const auto labelled = Objective::cross_entropy([&] { return model.logits(); }, model.labels);
  require_lean_as_plain(model.parameters, GENERATE(true, false) ? labelled : model.by_token(),
                        {.guess = std::make_shared<HeadBackpropGuess>(),
                         .guess_use = GuessAlone{},
                         .memory_budget = GENERATE(0, 1),
                         .perturb = Perturb::kActivations,
                         .whitening = 10,
                         .normalise = true});
}

TEST_CASE("LeanES on activations is right for every way to use a weight", "[optim][lean]") {
  const auto name = GENERATE(from_range(kModelsOfLayersAlone));
  CAPTURE(name);
  const auto model = layered_model(name);
  const Objective by_example = [&] { return model.losses(); };
  require_lean_as_plain(
      model.parameters, by_example,
      {.population = 2, .memory_budget = GENERATE(0, 1), .perturb = Perturb::kActivations});
}

TEST_CASE("LeanES updates a tied matrix of several blocks", "[optim][lean]") {
  // 8 times as many values are more than a block has, and the tokens fall in both blocks.
  const TokenModel model(at::kDouble, /*words=*/600'000);
  model.tokens[0][0] = 599'999;
  // The logits are so many that the lean step takes their cross-entropy in parts.
  const auto losses = [&] {
    return at::cross_entropy_loss(model.logits().flatten(0, 1), model.labels.flatten(), {},
                                  at::Reduction::None)
        .view({3, 4});
  };
  require_lean_as_plain({model.table}, losses,
                        {.probe = probe_number(2),
                         .perturb = Perturb::kActivations,
                         .credit = OwnCredit{},
                         .normalise = true});
}

TEST_CASE("LeanES on weights normalises, and takes FZOO's rule", "[optim][lean]") {
  torch::manual_seed(0);
  const std::vector weights{torch::randn({700, 800}, at::kDouble), torch::randn({3}, at::kDouble)};
  require_lean_as_plain(weights,
                        [&] { return weights[0].sin().mean() + weights[1].square().sum(); },
                        {.population = 3,
                         .probe = OneSided{.sigma = 0.1},
                         .rule = StandardisedLosses{},
                         .rank = GENERATE(0, 1),
                         .normalise = GENERATE(true, false)});
}

TEST_CASE("A lean step on tokens takes two passes, or three if the inputs do not fit",
          "[optim][lean]") {
  const TokenModel model;
  const int64_t budget = GENERATE(0, 1);
  optim::LeanES lean(model.parameters, 0.01,
                     {.probe = OneSided{},
                      .memory_budget = budget,
                      .perturb = Perturb::kActivations,
                      .credit = OwnCredit{}});
  int64_t calls = 0;
  for (int step = 0; step < 2; ++step) {
    calls = 0;
    lean.step([&] {
      ++calls;
      return model.losses();
    });
  }
  REQUIRE(calls == 2 + budget);
}

TEST_CASE("LeanES on activations moves nothing frozen, nor anything if the loss fails",
          "[optim][lean]") {
  const TokenModel model;
  model.table.requires_grad_(false);
  const auto before = flat_copy(model.parameters).clone();
  EstimatorOptions options{.perturb = Perturb::kActivations, .whitening = 1, .normalise = true};
  if (GENERATE(true, false)) {
    options.guess = std::make_shared<HeadBackpropGuess>();
    options.guess_use = GuessAlone{};
  }
  optim::LeanES lean(model.parameters, optim::SGDOptions(0.1).weight_decay(0.1), options);
  lean.step([&] { return model.losses() * NAN; });
  REQUIRE(flat_copy(model.parameters).equal(before));
  const auto unreached = lean.descend(model.by_token()).unreached;
  // The residual guess reaches neither the inner layer nor the gain, which then do not decay
  // either.
  REQUIRE(unreached == (options.guess ? std::vector<size_t>{2, 4} : std::vector<size_t>()));
  const auto moved = Layout::of(model.parameters).split(flat_copy(model.parameters).ne(before));
  for (size_t i = 0; i < moved.size(); ++i) {
    const bool moves = i > 0 && std::ranges::count(unreached, i - 1) == 0;
    REQUIRE(moved[i].eq(moves).all().item<bool>());
  }
}

TEST_CASE("Updates far below bfloat16's resolution add up to the right sum", "[optim][lean]") {
  const auto weight = torch::ones({64, 64}, at::kBFloat16);
  const auto inputs = torch::ones({1, 64}, at::kBFloat16);
  const Objective loss = [&] { return (inputs + at::linear(inputs, weight)).sum(); };
  optim::LeanES lean({weight}, 1e-4,
                     {.guess = std::make_shared<HeadBackpropGuess>(),
                      .guess_use = GuessAlone{},
                      .perturb = Perturb::kActivations});
  for (int step = 0; step < 100; ++step) {
    lean.descend(loss);
  }
  // Each weight's gradient is 1, and the next value below 1 is 0.004 away.
  REQUIRE(worst_z_score(weight.flatten().to(at::kDouble), torch::tensor(0.99)) < 4.5);
  optim::LeanES coarse({weight}, 1e-4,
                       {.probe = OneSided{.sigma = 1e-3}, .perturb = Perturb::kActivations});
  REQUIRE_THROWS_WITH(coarse.descend(loss), ContainsSubstring("would round away"));
}

}  // namespace fwdgrad::testing
