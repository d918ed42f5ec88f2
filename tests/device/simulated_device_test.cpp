#include "device/simulated_device.h"

#include "device/cases.h"

namespace fwdgrad::testing {

TEST_CASE("The simulated device refuses mixed tensors, and counts waits", "[device]") {
  const auto on_cpu = torch::arange(3.0);
  const auto x = on_cpu.to(simulated_device());
  REQUIRE_THROWS_WITH(x.dot(on_cpu), ContainsSubstring("mixes devices"));
  REQUIRE_THROWS_WITH(x + on_cpu, ContainsSubstring("device"));

  take_waits();
  const auto doubled = x * 2;
  REQUIRE(take_waits().empty());
  REQUIRE(doubled.sum().item<double>() == 6);
  REQUIRE(doubled.cpu().equal(on_cpu * 2));
  REQUIRE(x.index({x > 0}).numel() == 2);
  x.copy_(on_cpu);
  REQUIRE(take_waits() == std::vector<std::string>{"aten::_local_scalar_dense", "a copy to the CPU",
                                                   "aten::nonzero", "a copy from the CPU"});
}

TEST_CASE("The simulated device counts operators and copies, but no view", "[device]") {
  const auto x = torch::ones({2, 3}).to(simulated_device());
  take_launches();
  const auto transposed = x.t().unsqueeze(0)[0];
  std::ignore = x.new_empty({4});
  REQUIRE(take_launches().empty());
  std::ignore = x.mm(transposed.contiguous()).relu_();
  REQUIRE(take_launches().size() == 3);
}

TEST_CASE("A fused step launches few operators, whatever its population", "[device]") {
  const auto [width, population] = GENERATE(table<int64_t, int64_t>({{1000, 100}, {100, 10'000}}));
  const bool dual = GENERATE(true, false);
  Classifier problem({784, width, 10}, 100, Activation::kRelu, at::kFloat);
  problem.move_to(simulated_device());
  Estimator estimator(*problem.mlp,
                      {.population = population, .probe = probe_number(dual ? 0 : 1)});
  optim::SGD sgd(problem.mlp->parameters(), 0.01);
  estimator.backward(problem.objective());
  sgd.zero_grad();
  take_launches();
  take_waits();
  estimator.backward(problem.objective());
  sgd.step();

  // docs/benchmarks.md gives these numbers.
  const auto launches = take_launches();
  CAPTURE(population, dual, launches);
  REQUIRE(launches.size() <= (dual ? 54 : 55));
  REQUIRE(take_waits().size() == kWaitsOfBackward);
}

TEST_CASE("A batch that is not finite fails every member on another device", "[device]") {
  const auto problem = classifier_on(simulated_device());
  problem.inputs[GENERATE(0, 3, 5)][1].fill_(GENERATE(NAN, INFINITY));
  const auto estimate = problem.estimate({.population = 12, .probe = probe_number(GENERATE(0, 1))});
  REQUIRE(estimate.reduced_draw);
  REQUIRE(estimate.failures() == 12);
  REQUIRE_FALSE(estimate.dense().any().item<bool>());
}

TEST_CASE("Momentum and decay rest on another device while every loss fails", "[device]") {
  const auto problem = classifier_on(simulated_device());
  Estimator estimator(*problem.mlp, {.population = 4});
  optim::SGD sgd(problem.mlp->parameters(), optim::SGDOptions(0.1).momentum(0.9).weight_decay(1));
  const auto step = [&] {
    sgd.zero_grad();
    estimator.backward(problem.objective());
    sgd.step();
    return flat_copy(problem.mlp->parameters());
  };
  const auto before = step();
  problem.inputs[0].fill_(NAN);
  REQUIRE(step().equal(before));
}

TEST_CASE("A closure that starts to change its batch draws densely on another device", "[device]") {
  Classifier problem({60, 40, 3}, 6);
  problem.move_to(simulated_device());
  Estimator estimator(*problem.mlp, {.population = 64, .backend = Backend::kTorch});
  double scale = 1;
  double growth = 0;
  const auto loss = [&] { return problem.mlp->forward(problem.inputs * (scale += growth)).sum(); };
  REQUIRE(estimator.estimate(loss).reduced_draw);
  growth = 1;
  const auto estimate = estimator.estimate(loss);
  REQUIRE_FALSE(estimate.reduced_draw);
  REQUIRE(estimate.failures() == 0);
}

TEST_CASE("Every method takes the CPU's steps on another device", "[device]") {
  const auto& given = GENERATE(from_range(device_cases()));
  CAPTURE(given.name);
  require_same_descent(given, simulated_device());
}

TEST_CASE("A step waits for the device as often as the manual says", "[device]") {
  const auto& given = GENERATE(from_range(device_cases()));
  CAPTURE(given.name);
  const Descent descent = given.start(simulated_device());
  descent.step();
  take_waits();
  std::vector<std::string> most;
  for (int step = 1; step < kDeviceSteps; ++step) {
    descent.step();
    most = std::max(most, take_waits(),
                    [](const auto& left, const auto& right) { return left.size() < right.size(); });
  }
  CAPTURE(most);
  REQUIRE(most.size() == given.waits);
}

TEST_CASE("Another device takes the reduced draw too", "[device]") {
  const auto probe = probe_number(GENERATE(0, 1));
  const auto problem = classifier_on(simulated_device());
  REQUIRE(problem.estimate({.population = 12, .probe = probe}).reduced_draw);
}

TEST_CASE("Every pass of an estimate has one dropout mask on another device", "[device]") {
  require_one_dropout_mask(simulated_device());
}

TEST_CASE("Joint Descent abandons a step that is not finite on another device", "[device]") {
  const auto x = torch::ones({2}).to(simulated_device()).requires_grad_();
  const auto y = torch::ones({2}).to(simulated_device()).requires_grad_();
  // The second gradient is infinite, or else the second weight overflows.
  const bool overflows = GENERATE(true, false);
  const auto loss = [&] { return (x + (overflows ? 1e10 * y : (y - 1).sqrt())).sum(); };
  optim::SGD sgd({x, y}, 1e30);
  optim::JointDescent joint(sgd, {torch::ones({1})}, {.train_probability = 1 - 1e-9});
  joint.step(loss);
  REQUIRE(joint.evaluations().failures == 1);
  REQUIRE(flat_copy({x, y}).cpu().equal(torch::ones({4})));
}

}  // namespace fwdgrad::testing
