// Activation perturbation on closures that do more than run one layer after another.
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

struct TwoLayers {
  nn::Linear first{3, 2};
  nn::Linear second{3, 2};
  nn::ModuleList both{first, second};
  at::Tensor inputs = torch::linspace(0, 50, 21, at::kDouble).sin().view({7, 3});

  TwoLayers() { both->to(at::kDouble); }

  /// 14 directions span the first layer's outputs, so `Projection` gives its exact gradient.
  [[nodiscard]] Estimate estimate(const Objective& objective) const {
    return Estimator(*both,
                     {.population = 14, .rule = Projection{}, .perturb = Perturb::kActivations})
        .estimate(objective);
  }
};

}  // namespace

TEST_CASE("One link between any two examples is found", "[activations]") {
  const int from = GENERATE(range(0, 7));
  const int to = GENERATE(range(0, 7));
  CAPTURE(from, to);
  TwoLayers net;
  const auto mixing = torch::eye(7, at::kDouble);
  mixing[to][from] += 1;
  const auto losses = [&] { return mixing.mm(net.first(net.inputs)).square().sum(1); };
  const auto estimate = net.estimate(losses);
  REQUIRE(estimate.per_example == (from == to));
  REQUIRE(relative_gap(estimate.gradients[0].flatten(),
                       backprop([&] { return losses().mean(); }, {net.first->weight})) < 1e-8);
}

TEST_CASE("Only a read of a weight's values gives it noise of its own", "[activations]") {
  TwoLayers net;
  const auto& weight = net.first->weight;
  const auto by_type = net.estimate([&] {
    return net.first(net.inputs.to(weight).type_as(weight) + weight.new_zeros({3})).square().sum(1);
  });
  REQUIRE(by_type.with_weight_noise.empty());
  const auto penalised =
      net.estimate([&] { return net.first(net.inputs).square().sum(1) + weight.square().sum(); });
  REQUIRE(penalised.with_weight_noise == std::vector<size_t>{0});
}

TEST_CASE("A norm's parameters outlast a failed example, and are refused with ranks",
          "[activations]") {
  TwoLayers net;
  nn::LayerNorm norm(nn::LayerNormOptions({2}));
  norm->to(at::kDouble);
  net.both->push_back(norm);
  net.inputs[0][0] = NAN;
  const auto losses = [&] { return norm(net.first(net.inputs)).exp().sum(1); };
  REQUIRE(net.estimate(losses).gradients.back().abs().min().item<double>() > 0);
  Estimator ranking(
      *net.both, {.probe = Antithetic{}, .rule = CentredRanks{}, .perturb = Perturb::kActivations});
  REQUIRE_THROWS_WITH(ranking.estimate(losses), ContainsSubstring("Freeze it"));
}

TEST_CASE("A closure that changes its layers between calls is refused", "[activations]") {
  TwoLayers net;
  // Two plain calls check that the loss repeats, and a third finds the layers.
  int calls = 0;
  const auto swapping = [&] { return (calls++ < 3 ? net.first : net.second)(net.inputs).sum(1); };
  REQUIRE_THROWS_WITH(net.estimate(swapping), ContainsSubstring("the same layers"));
  calls = 0;
  const auto skipping = [&] {
    const auto output = net.first(net.inputs);
    return (calls++ < 3 ? output * net.second(net.inputs) : output).sum(1);
  };
  REQUIRE_THROWS_WITH(net.estimate(skipping), ContainsSubstring("the same layers"));
}

TEST_CASE("A branch on the batch's values keeps FG exact", "[activations]") {
  TwoLayers net;
  const auto clean = net.first(net.inputs).sum().item<double>();
  const auto losses = [&] {
    const auto output = net.first(net.inputs);
    const bool moved = std::abs(output.sum().item<double>() - clean) > 1e-6;
    return (moved ? output * net.second(net.inputs) : output).square().sum(1);
  };
  REQUIRE(relative_gap(net.estimate(losses).gradients[0].flatten(),
                       backprop([&] { return losses().mean(); }, {net.first->weight})) < 1e-8);
}

TEST_CASE("A convolution's gradient is summed over many images in parts", "[activations]") {
  torch::manual_seed(1);
  // 300 images have 1.2 million values in their patches, and two outputs each.
  nn::Conv2d convolution(nn::Conv2dOptions(4, 2, 32).groups(2));
  convolution->to(at::kDouble);
  const auto images = torch::randn({300, 4, 32, 32}, at::kDouble);
  const auto losses = [&] { return convolution(images).flatten(1).sin().sum(1); };
  Estimator estimator(*convolution, {.population = 2,
                                     .distribution = Distribution::kOrthogonal,
                                     .perturb = Perturb::kActivations});
  REQUIRE(relative_gap(estimator.estimate(losses).dense(),
                       backprop([&] { return losses().mean(); }, convolution->parameters())) <
          1e-9);
}

}  // namespace fwdgrad::testing
