// What the torch backend holds. The benchmarks measure it in bytes.
#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("A smaller budget or larger activations make more chunks of the same estimate",
          "[general][memory]") {
  const auto x = torch::linspace(1, 2, 4, at::kDouble);
  const auto measure = [&](int64_t activations, int64_t budget) {
    int calls = 0;
    const auto inputs = torch::ones({activations / 4, 1}, at::kDouble);
    const auto estimate = Estimator({x}, {.population = 32, .memory_budget = budget}).estimate([&] {
      ++calls;
      return (inputs * x).sin().mean();
    });
    return std::pair(calls - 3, estimate);
  };  // Each count includes the plain pass that measures the activations, but not the audit's
      // three.
  const auto [roomy_calls, roomy] = measure(10'000, 0);
  const auto [tight_calls, tight] = measure(10'000, 4'000'000);
  REQUIRE(roomy_calls == 2);
  REQUIRE(tight_calls > 2);
  REQUIRE(tight_calls < 32);
  REQUIRE(measure(100, 4'000'000).first == 2);
  REQUIRE(measure(10'000, 1).first == 32);
  require_same_estimate(tight, roomy, 1e-12);
}

TEST_CASE("A cheap closure runs once for a step, until it grows", "[general][memory]") {
  const auto x = torch::linspace(1, 2, 4, at::kDouble);
  const EstimatorOptions options{
      .population = 32, .probe = probe_number(GENERATE(0, 1)), .memory_budget = 4'000'000};
  int calls = 0;
  const auto step = [&](Estimator& estimator, int64_t rows) {
    calls = 0;
    estimator.set_step(0);
    return estimator.estimate([&] {
      ++calls;
      return (torch::ones({rows, 1}, at::kDouble) * x).sin().mean();
    });
  };
  Estimator estimator({x}, options);
  const auto first = step(estimator, 2);
  REQUIRE(step(estimator, 2).dense().equal(first.dense()));
  REQUIRE(calls == 1);

  const auto grown = step(estimator, 2500);
  const int first_calls = calls;
  REQUIRE(step(estimator, 2500).dense().equal(grown.dense()));
  // The first of those steps began with a run that was ended early.
  REQUIRE(calls > 2);
  REQUIRE(first_calls == calls + 1);
}

TEST_CASE("A batch that grows after a cheap step is measured before the members meet it",
          "[general][memory]") {
  const auto x = torch::ones({4});
  Estimator estimator({x}, {.population = 100, .probe = Antithetic{}, .memory_budget = 4'000'000});
  auto inputs = torch::ones({2, 1});
  int calls = 0;
  const auto loss = [&] {
    ++calls;
    return (inputs * x).sum();
  };
  estimator.estimate(loss);
  // This is within what a cheap pass may hold for each member, so only its growth can show it.
  inputs = torch::ones({100, 1});
  calls = 0;
  estimator.estimate(loss);
  // One run is ended at its first operator, one measures the memory, and one takes the members.
  REQUIRE(calls == 3);
}

TEST_CASE("An unrolled cell's earlier states are freed as it runs", "[general][memory]") {
  const EstimatorOptions options{
      .population = 2, .probe = probe_number(GENERATE(0, 1)), .batched = false};
  nn::RNNCell cell(2, 8);
  const auto input = torch::ones({1, 2});
  int64_t most_alive = 0;
  const auto loss = [&] {
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> states;
    at::Tensor state;
    for (int step = 0; step < 100; ++step) {
      state = cell->forward(input, state);
      states.push_back(state.storage().getWeakStorageImpl());
    }
    most_alive = std::max<int64_t>(
        most_alive, std::ranges::count_if(states, [](const auto& s) { return !s.expired(); }));
    return state.sum();
  };
  Estimator(*cell, options).estimate(loss);
  REQUIRE(most_alive == 1);
  loss();  // With backprop's graph.
  REQUIRE(most_alive == 100);
}

}  // namespace fwdgrad::testing
