#include "support/awkward_models.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("check finds that stock modules agree with backprop", "[check]") {
  const auto name = GENERATE(from_range(kStockModels));
  const auto model = stock_model(name, GENERATE(at::kDouble, at::kFloat));
  const auto probe = GENERATE(Probe(Dual{}), Probe(Antithetic{}), Probe(Plain{}));
  const auto report = check(Estimator(*model.module, {.probe = probe}), model.loss());
  CAPTURE(name, probe.index(), report);
  REQUIRE(report.parameters.size() == model.module->parameters().size());
  REQUIRE(report.agrees());
}

TEST_CASE("check agrees on awkward models, and leaves no trace", "[check]") {
  const auto name =
      GENERATE(filter([](const std::string& model) { return model.find("once") == model.npos; },
                      from_range(awkward_model_names())));
  const auto state = [&](bool checked) {
    torch::manual_seed(1);
    AwkwardModel model(name, at::kCPU);
    const auto loss = [&] { return model.loss(); };
    if (checked) {
      const auto report = check(Estimator(model), loss);
      CAPTURE(name, report);
      REQUIRE(report.agrees());
      REQUIRE_FALSE(model.first->weight.grad().defined());
    }
    loss();
    return model.state();
  };
  REQUIRE(state(true).equal(state(false)));
}

TEST_CASE("check leaves no graph on a cache that the loss writes to", "[check]") {
  const auto w = torch::ones({2}, at::requires_grad());
  const auto cache = torch::zeros({3, 2});
  REQUIRE(check(Estimator({w}), [&] { return cache[1].copy_(w.square()).sum(); }).agrees());
  REQUIRE_FALSE(cache.requires_grad());
}

TEST_CASE("check names the parameters that disagree with backprop", "[check]") {
  torch::manual_seed(1);
  AwkwardModel model("an output that is kept", at::kCPU);
  const auto with_target = [&] {
    const auto prediction = model.last(model.memory);
    const at::NoGradGuard no_graph;
    return std::pair(prediction, model.hidden().slice(2, 0, 2));
  };
  const auto loss = [&] {
    const auto [prediction, target] = with_target();
    return (prediction - target).square().mean();
  };
  const auto report = check(Estimator(model, {.probe = probe_number(GENERATE(0, 1))}), loss);
  REQUIRE(report.disagreeing() == std::vector<std::string>{"first.weight", "first.bias"});
  REQUIRE_THAT(c10::str(report), ContainsSubstring("first.bias: ") && !ContainsSubstring("last"));
  REQUIRE(check(Estimator(model, {.probe = probe_number(1)}), loss, {.tolerance = 1e9}).agrees());
  REQUIRE_THROWS_WITH(check(Estimator(model), loss, {.directions = 0}),
                      ContainsSubstring("at least 1"));
}

TEST_CASE("check finds a sigma that is too small, in a list of plain tensors", "[check]") {
  const std::vector<at::Tensor> weights{torch::ones({3}), torch::full({3}, 1e6)};
  const auto loss = [&] { return weights[0].sum() + (weights[1] - 1e6).sum(); };
  const auto report = check(Estimator(weights, {.probe = Antithetic{}}), loss);
  REQUIRE(report.disagreeing() == std::vector<std::string>{"parameter 1"});
  REQUIRE_FALSE(weights[0].requires_grad());
}

}  // namespace fwdgrad::testing
