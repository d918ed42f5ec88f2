#include "support/own_parts.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {
namespace {

void require_step_of_estimator_and_sgd(const std::function<StockModel()>& make,
                                       const std::function<EstimatorOptions()>& options) {
  const auto sgd_options = optim::SGDOptions(0.1).weight_decay(0.01);
  const auto plain = make();
  const auto start = flat_copy(plain.module->parameters());
  Estimator estimator(*plain.module, options());
  optim::SGD sgd(plain.module->parameters(), sgd_options);
  const auto model = make();
  optim::LeanES lean(*model.module, sgd_options, options());

  for (int step = 0; step < 2; ++step) {
    sgd.zero_grad();
    const auto expected = estimator.backward(plain.loss());
    sgd.step();
    REQUIRE(relative_gap(lean.descend(model.loss()).slopes, expected.slopes) < 1e-9);
  }
  REQUIRE(relative_gap(flat_copy(model.module->parameters()) - start,
                       flat_copy(plain.module->parameters()) - start) < 1e-9);
  REQUIRE_FALSE(model.module->parameters()[0].grad().defined());
  for (const auto& buffer : model.module->named_buffers()) {
    REQUIRE(buffer->allclose(plain.module->named_buffers()[buffer.key()]));
  }
}

}  // namespace

TEST_CASE("LeanES takes the step of an Estimator and SGD", "[optim][lean]") {
  const auto name = GENERATE(from_range(kStockModels));
  const int variant = GENERATE(0, 1, 2, 3);
  CAPTURE(name, variant);
  require_step_of_estimator_and_sgd(
      [&] { return stock_model(name); },
      [&] {
        return EstimatorOptions{.population = 3,
                                .probe = probe_number(variant == 3 ? 1 : variant),
                                .rule = variant == 3 ? Rule(CentredRanks{}) : MeanOfSlopes{}};
      });
}

TEST_CASE("LeanES takes any noise, rule and guess", "[optim][lean]") {
  using Choose = std::function<void(EstimatorOptions&)>;
  const std::vector<Choose> choices = {
      [](auto& options) { options.noise = std::make_shared<GrowingScales>(); },
      [](auto& options) { options.noise = std::make_shared<AdaptiveScales>(); },
      [](auto& options) { options.rule = Standardised(0.01); },
      [](auto& options) { options.rule = Projection{}; },
      [](auto& options) { options.distribution = Distribution::kOrthogonal; },
      [](auto& options) { options.guide = Guide{}; },
      [](auto& options) { options.guess = std::make_shared<BootstrappedGuess>(0.5); },
      [](auto& options) { options.batched = false; },
      [](auto& options) { options.normalise = true; },
      [](auto& options) { options.rank = 2; },
      [](auto& options) {
        options.rank = 2;
        options.probe = Dual{};
      },
  };
  const size_t choice = GENERATE_COPY(range<size_t>(0, choices.size()));
  const auto name = GENERATE(as<std::string>(), "convolution", "dropout");
  CAPTURE(choice, name);
  require_step_of_estimator_and_sgd([&] { return stock_model(name); },
                                    [&] {
                                      EstimatorOptions options{.population = 3,
                                                               .probe = Antithetic{}};
                                      choices[choice](options);
                                      return options;
                                    });
}

TEST_CASE("LeanES takes the same step by ask and tell", "[optim][lean]") {
  const EstimatorOptions options{
      .population = 3, .probe = probe_number(GENERATE(1, 2)), .rank = GENERATE(0, 1)};
  const auto stepped = stock_model("convolution");
  optim::LeanES(*stepped.module, 0.1, options).descend(stepped.loss());

  const auto model = stock_model("convolution");
  optim::LeanES lean(*model.module, 0.1, options);
  const Candidates candidates = lean.ask();
  std::vector<double> losses(candidates.size());
  for (int64_t i = 0; i < candidates.size(); ++i) {
    losses[i] = candidates.evaluate(i, [&] { return model.loss()().item<double>(); });
  }
  lean.tell(candidates, losses);
  REQUIRE(relative_gap(flat_copy(model.module->parameters()),
                       flat_copy(stepped.module->parameters())) < 1e-9);
  REQUIRE_FALSE(model.module->parameters()[0].grad().defined());
  REQUIRE_THROWS_WITH(candidates[0], ContainsSubstring("only until its next step"));
  REQUIRE_THROWS_WITH(lean.tell(candidates, losses), ContainsSubstring("once for each ask"));
}

TEST_CASE("LeanES is right on a strided tensor of several blocks", "[optim][lean]") {
  const auto make = [] {
    torch::manual_seed(1);
    const auto module = std::make_shared<nn::Module>();
    const auto weight =
        module->register_parameter("weight", torch::randn({1001, 601}, at::kDouble).t());
    return StockModel{.module = module, .output = [weight] { return weight.mean(0); }};
  };
  const auto distribution = GENERATE(Distribution::kGaussian, Distribution::kRademacher);
  require_step_of_estimator_and_sgd(make, [&] {
    return EstimatorOptions{
        .population = 2, .probe = Antithetic{.sigma = 0.1}, .distribution = distribution};
  });
}

TEST_CASE("LeanES keeps apart large tensors that the loss holds at once", "[optim][lean]") {
  const auto slopes = [](bool lean) {
    torch::manual_seed(0);
    const std::vector weights{torch::randn({600'000}, at::kDouble),
                              torch::randn({600'000}, at::kDouble)};
    const auto loss = [&] {
      const auto view = weights[0].view({-1});
      return view.dot(weights[1]) + weights[1].dot(weights[0].sin());
    };
    const EstimatorOptions options{.population = 2, .probe = Antithetic{}};
    return lean ? optim::LeanES(weights, 0.1, options).descend(loss).slopes
                : Estimator(weights, options).estimate(loss).slopes;
  };
  REQUIRE(relative_gap(slopes(true), slopes(false)) < 1e-9);
}

TEST_CASE("1,000 ES steps at a rate of 0 leave the weights their bits", "[optim][lean]") {
  const auto dtype = GENERATE(at::kHalf, at::kBFloat16, at::kFloat);
  const auto x = torch::linspace(-3, 5, 64).to(dtype);
  const auto before = x.clone();
  const auto loss = [&] { return x.square().mean(); };
  const EstimatorOptions options{.probe = Antithetic{.sigma = 0.1},
                                 .batched = GENERATE(true, false)};
  Estimator estimator({x}, options);
  optim::SGD sgd({x}, 0.0);
  optim::LeanES lean({x}, 0.0, {.probe = options.probe});
  for (int step = 0; step < 1000; ++step) {
    sgd.zero_grad();
    estimator.backward(loss);
    sgd.step();
    lean.step(loss);
  }
  REQUIRE(x.view(at::kByte).equal(before.view(at::kByte)));
}

TEST_CASE("LeanES moves nothing that is frozen, nor anything when the loss fails",
          "[optim][lean]") {
  nn::Linear layer(3, 2);
  layer->bias.requires_grad_(false);
  const auto before = flat_copy(layer->parameters());
  optim::LeanES lean(*layer, 0.1, {.population = 2});
  const auto loss = [&] { return layer(torch::ones({3})).square().sum(); };
  int calls = 0;
  REQUIRE_THROWS_WITH(
      lean.step([&] { return ++calls == 3 ? throw std::runtime_error("halfway") : loss(); }),
      "halfway");
  REQUIRE(lean.descend([&] { return loss() * std::nan(""); }).failures() == 2);
  REQUIRE_THROWS_WITH(lean.step([] { return torch::ones({}); }), ContainsSubstring("no parameter"));
  REQUIRE(flat_copy(layer->parameters()).equal(before));

  lean.step(loss);
  REQUIRE(flat_copy(layer->parameters()).ne(before).equal(torch::arange(8) < 6));
}

TEST_CASE("LeanES refuses momentum", "[optim][lean]") {
  const auto x = torch::ones({3});
  REQUIRE_THROWS_WITH(
      optim::LeanES({x}, optim::LeanESOptions(0.1).momentum(0.9)).step([&] { return x.sum(); }),
      ContainsSubstring("momentum"));
}

}  // namespace fwdgrad::testing
