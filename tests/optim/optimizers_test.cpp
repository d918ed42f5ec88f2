#include <catch2/catch_template_test_macros.hpp>
#include <sstream>
#include <tuple>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

template <typename OptimizerType, typename OptionsType>
struct Kind {
  using Optimizer = OptimizerType;
  using Options = OptionsType;
};

using Optimizers =
    std::tuple<Kind<optim::SGD, optim::SGDOptions>, Kind<optim::Momentum, optim::MomentumOptions>,
               Kind<optim::Adam, optim::AdamOptions>>;

/// Steps on a gradient of 2, then of -1, from x = 0, and returns where that ends.
template <typename Optimizer, typename Options>
double after_two_steps(const Options& options) {
  const auto x = torch::zeros({}, at::kDouble);
  Optimizer optimizer({x}, options);
  for (const double gradient : {2.0, -1.0}) {
    x.mutable_grad() = torch::tensor(gradient, at::kDouble);
    optimizer.step();
  }
  return x.item<double>();
}

}  // namespace

TEST_CASE("Each optimiser takes the paper's step", "[optim]") {
  REQUIRE_THAT(after_two_steps<optim::SGD>(0.1), WithinAbs(-0.1, 1e-15));
  // m starts at 0, and goes to 0.5, then to 0.125.
  REQUIRE_THAT(after_two_steps<optim::Momentum>(optim::MomentumOptions(0.1).beta(0.25)),
               WithinAbs(-0.0625, 1e-15));
  REQUIRE_THAT(after_two_steps<optim::Momentum>(optim::MomentumOptions(0.1).beta(1)),
               WithinAbs(-0.1, 1e-15));
  const double mean = (0.09 * 2 - 0.1) / (1 - 0.9 * 0.9);
  const double square = (0.000999 * 4 + 0.001) / (1 - 0.999 * 0.999);
  REQUIRE_THAT(after_two_steps<optim::Adam>(0.1),
               WithinAbs(-0.1 * (2 / (2 + 1e-8) + mean / (std::sqrt(square) + 1e-8)), 1e-14));
}

TEMPLATE_LIST_TEST_CASE("Groups keep their own rates under a scheduler", "[optim]", Optimizers) {
  using Options = TestType::Options;
  const auto group = [](double rate) {
    return torch::optim::OptimizerParamGroup({torch::zeros({1})}, std::make_unique<Options>(rate));
  };
  // 1e-3 is Adam's own default, which LibTorch takes for unset.
  typename TestType::Optimizer optimizer(
      {group(1e-3), torch::optim::OptimizerParamGroup({torch::zeros({1})})}, Options(0.5));
  optimizer.add_param_group(group(0.25));
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/1, /*gamma=*/0.5);
  scheduler.step();
  scheduler.step();

  std::vector<double> rates;
  for (const auto& each : optimizer.param_groups()) {
    rates.push_back(each.options().get_lr());
  }
  REQUIRE(rates == std::vector{5e-4, 0.25, 0.125});
}

TEMPLATE_LIST_TEST_CASE("Saving and loading resumes bit for bit", "[optim]", Optimizers) {
  const auto train = [](const Classifier& problem, auto& optimizer, uint64_t first, uint64_t end) {
    Estimator estimator(*problem.mlp, {.population = 4});
    for (estimator.set_step(first); estimator.step() < end;) {
      optimizer.zero_grad();
      estimator.backward(problem.objective());
      optimizer.step();
    }
  };
  const Classifier original({6, 5, 3}, 8);
  typename TestType::Optimizer first(original.mlp->parameters(), 0.01);
  train(original, first, 0, 10);
  std::stringstream weights;
  std::stringstream state;
  torch::save(original.mlp, weights);
  torch::save(first, state);
  train(original, first, 10, 20);

  Classifier resumed({6, 5, 3}, 8);
  torch::load(resumed.mlp, weights);
  typename TestType::Optimizer second(resumed.mlp->parameters(), 0.7);
  torch::load(second, state);
  train(resumed, second, 10, 20);
  REQUIRE(flat_copy(resumed.mlp->parameters()).equal(flat_copy(original.mlp->parameters())));
}

TEMPLATE_LIST_TEST_CASE("A rate for each problem is an optimiser for each", "[optim]", Optimizers) {
  torch::manual_seed(0);
  const auto rates = torch::tensor({0.01, 0.3}, at::kDouble);
  const auto together = torch::ones({2, 3}, at::kDouble);
  const auto alone = torch::ones({3}, at::kDouble);
  typename TestType::Optimizer both({together}, 1);
  typename TestType::Optimizer second({alone}, 0.3);
  for (int step = 0; step < 5; ++step) {
    together.mutable_grad() = torch::randn_like(together);
    alone.mutable_grad() = together.grad()[1].clone();
    optim::step_with_learning_rates(both, rates);
    second.step();
  }
  REQUIRE(relative_gap(together[1], alone) < 1e-14);
  REQUIRE_THROWS_WITH(optim::step_with_learning_rates(second, rates),
                      ContainsSubstring("do not span"));
}

TEMPLATE_LIST_TEST_CASE("A weight listed twice moves once", "[optim]", Optimizers) {
  const auto moved = [](size_t uses) {
    const auto x = torch::zeros({1});
    x.mutable_grad() = torch::ones({1});
    typename TestType::Optimizer optimizer(std::vector(uses, x), 1);
    optim::step_with_learning_rates(optimizer, torch::tensor({0.5}));
    return x.item<float>();
  };
  REQUIRE(moved(2) == moved(1));
}

TEST_CASE("A weight in two groups is refused", "[optim]") {
  const torch::optim::OptimizerParamGroup group({torch::zeros({1})});
  REQUIRE_THROWS_WITH(optim::SGD(std::vector{group, group}, 0.1),
                      Catch::Matchers::ContainsSubstring("also in an earlier group"));
}

TEST_CASE("A file for another optimiser, shape or format is refused", "[optim]") {
  const std::vector parameters{torch::zeros({2, 3})};
  optim::Adam adam(parameters);
  const auto load_from = [&](const auto& other) {
    std::stringstream file;
    torch::save(other, file);
    torch::load(adam, file);
  };
  REQUIRE_THROWS_WITH(load_from(optim::SGD(parameters, 0.1)), ContainsSubstring("optim::SGD"));
  REQUIRE_THROWS_WITH(load_from(optim::Adam({torch::zeros({3, 2})})), ContainsSubstring("[3, 2]"));
  REQUIRE_THROWS_WITH(load_from(torch::optim::Adam(parameters)), ContainsSubstring("not saved by"));

  torch::serialize::OutputArchive newer;
  newer.write("fwdgrad_format", c10::IValue(3));
  std::stringstream file;
  newer.save_to(file);
  REQUIRE_THROWS_WITH(torch::load(adam, file), ContainsSubstring("format 3"));
}

TEST_CASE("Optimisers refuse bad options with the rule", "[optim]") {
  const std::vector parameters{torch::zeros({1})};
  REQUIRE_THROWS_WITH(optim::Momentum(parameters, -1), ContainsSubstring("not negative"));
  REQUIRE_THROWS_WITH(optim::MomentumOptions(0.1).beta(0), ContainsSubstring("above 0"));
  const torch::optim::OptimizerParamGroup group(parameters, std::make_unique<optim::SGDOptions>(1));
  REQUIRE_THROWS_WITH(optim::Momentum({group}, 0.1), ContainsSubstring("MomentumOptions"));
}

}  // namespace fwdgrad::testing
