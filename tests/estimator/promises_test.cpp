// Promises of the headers and of docs/models.md that belong to no one part of the library.
#include <future>
#include <iostream>
#include <sstream>

#include "fwdgrad/operators/unwrapped.h"
#include "support/guesses.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {

TEST_CASE("A step that measures nothing moves nothing, whatever the optimiser", "[promises]") {
  const auto x = torch::ones({3}, at::kDouble);
  double poison = 0;
  const auto loss = [&] { return x.square().sum() * (1 + poison); };
  const auto sgd = torch::optim::SGDOptions(0.1).weight_decay(0.1);
  EstimatorOptions options{.population = 4, .probe = probe_number(GENERATE(0, 1, 2))};
  const auto require_no_move = [&](const std::function<void()>& step) {
    poison = 0;
    const auto start = x.clone();
    step();
    const auto moved = x.clone();
    REQUIRE_FALSE(moved.equal(start));
    poison = NAN;
    step();
    REQUIRE(x.equal(moved));
  };

  optim::LeanES lean({x}, sgd, options);
  require_no_move([&] { lean.step(loss); });
  options.guess = GENERATE(true, false) ? fixed_guess(x.clone()) : nullptr;
  Estimator estimator({x}, options);
  torch::optim::Adam adam({x}, 0.1);
  require_no_move([&] {
    adam.zero_grad();
    estimator.backward(loss);
    adam.step();
  });
  options.guess = fixed_guess(x.clone());
  optim::BFG bfg({x}, optim::BFGOptions(sgd).momentum(0.9), options);
  require_no_move([&] { bfg.step(loss); });
}

TEST_CASE("Ranks still learn when one loss of every pair fails", "[promises]") {
  const auto x = torch::ones({3}, at::kDouble);
  Estimator estimator({x}, {.population = 2, .probe = Antithetic{}, .rule = CentredRanks{}});
  REQUIRE(estimator.tell(estimator.ask(), {NAN, NAN, NAN, NAN}).failures() == 2);
  REQUIRE_FALSE(x.grad().defined());
  REQUIRE(estimator.tell(estimator.ask(), {1, NAN, 2, NAN}).failures() == 2);
  REQUIRE(x.grad().any().item<bool>());
}

TEST_CASE("FG stops at NoGradGuard and at detach, and ES sees through both", "[promises]") {
  const auto x = torch::ones({}, at::kDouble);
  const auto loss = [&] {
    const auto target = [&] {
      const at::NoGradGuard no_graph;
      return 4 * x;
    };
    return x + (2 * x.detach()) + target();
  };
  const bool dual = GENERATE(true, false);
  Estimator estimator({x}, {.probe = probe_number(dual ? 0 : 1),
                            .distribution = Distribution::kRademacher,
                            .batched = GENERATE(true, false)});
  REQUIRE_THAT(estimator.estimate(loss).dense().item<double>(), WithinRel(dual ? 1 : 7, 1e-12));
}

TEST_CASE("ES sees a read through data_ptr", "[promises]") {
  const auto x = torch::ones({}, at::kDouble);
  Estimator estimator({x}, {.probe = Antithetic{},
                            .distribution = Distribution::kRademacher,
                            .batched = GENERATE(true, false)});
  const auto estimate = estimator.estimate([&] { return x + *x.data_ptr<double>(); });
  REQUIRE_THAT(estimate.dense().item<double>(), WithinRel(2, 1e-9));
}

TEST_CASE("Any guess goes with any use and probe, except Plain along it", "[promises]") {
  const auto name = GENERATE(from_range(kGuesses));
  const auto use =
      GENERATE(GuessUse(ControlVariate{}), GuessAlone{}, AlongGuess{}, BestStepAlongGuess{0.1});
  const int probe = GENERATE(range(0, 4));
  CAPTURE(name, use.index(), probe);
  const auto model = stock_model("dropout");
  const auto second_estimate = [&] {
    Estimator estimator(
        *model.module,
        {.probe = probe_number(probe), .guess = guess_named(name, 0.01), .guess_use = use});
    estimator.estimate(model.loss());
    return estimator.estimate(model.loss());
  };
  if (probe == 3 && use.index() >= 2) {
    REQUIRE_THROWS_WITH(second_estimate(), ContainsSubstring("Along a guess"));
  } else {
    const auto estimate = second_estimate();
    REQUIRE(estimate.guess.any().item<bool>());
    REQUIRE(estimate.dense().isfinite().all().item<bool>());
  }
}

TEST_CASE("The dense guess refuses more than its bytes", "[promises]") {
  const auto x = torch::ones({100});
  const auto estimate = [&](int64_t bytes) {
    const LearnedGuessOptions dense{.form = LearnedForm::kDense, .beta = 0.1, .max_bytes = bytes};
    return Estimator({x}, {.guess = std::make_shared<LearnedGuess>(dense)}).estimate([&] {
      return x.sum();
    });
  };
  REQUIRE(estimate(50'000).failures() == 0);
  REQUIRE_THROWS_WITH(estimate(30'000), ContainsSubstring("max_bytes"));
}

TEST_CASE("A guess with a state for each example refuses another size of batch", "[promises]") {
  const Classifier problem({5, 4, 3}, 6);
  Estimator estimator(
      *problem.mlp, {.guess = guess_named("bootstrapped", 0.1), .perturb = Perturb::kActivations});
  estimator.estimate(problem.objective());
  REQUIRE_THROWS_WITH(estimator.estimate(problem.mlp->cross_entropy(problem.inputs.slice(0, 1),
                                                                    problem.labels.slice(0, 1))),
                      ContainsSubstring("shape"));
}

TEST_CASE("Candidates are the same from any thread, and outlive their module", "[promises]") {
  const auto candidates =
      Estimator(*nn::Linear(30, 20), {.population = 4, .probe = Antithetic{}}).ask();
  std::vector<std::future<at::Tensor>> made(candidates.size());
  for (int64_t i = 0; i < candidates.size(); ++i) {
    made[i] = std::async(std::launch::async, [&, i] { return flat_copy(candidates[i]); });
  }
  for (int64_t i = 0; i < candidates.size(); ++i) {
    REQUIRE(made[i].get().equal(candidates.dense()[i]));
  }
}

TEST_CASE("A chunk that runs out of memory is halved, for the same estimate", "[promises]") {
  const auto x = torch::linspace(1, 2, 3, at::kDouble);
  int64_t most_members = 11;
  const auto loss = [&] {
    auto value = x.square().sum();
    const detail::Unwrapped plain(value);
    TORCH_CHECK_WITH(OutOfMemoryError, plain.value.numel() <= most_members, "out of memory");
    return value;
  };
  const EstimatorOptions options{.population = 11, .probe = Antithetic{}};
  const auto expected = Estimator({x}, options).estimate(loss);
  most_members = 3;
  const auto halved = Estimator({x}, options).estimate(loss);
  REQUIRE_FALSE(halved.looped());
  require_same_estimate(halved, expected, 1e-12);
}

TEST_CASE("An estimate prints nothing, and raises none of LibTorch's warnings", "[promises]") {
  struct Listener : c10::WarningHandler {
    void process(const c10::Warning& warning) override { text << warning.msg(); }
    std::ostringstream text;
  } listener;
  const auto model = stock_model(GENERATE(from_range(kStockModels)), at::kFloat);
  Estimator estimator(*model.module, {.population = 2, .probe = probe_number(GENERATE(0, 1))});
  const c10::WarningUtils::WarningHandlerGuard listening(&listener);
  auto* const out = std::cout.rdbuf(listener.text.rdbuf());
  auto* const error = std::cerr.rdbuf(listener.text.rdbuf());
  estimator.backward(model.loss());
  std::cout.rdbuf(out);
  std::cerr.rdbuf(error);
  REQUIRE(listener.text.str().empty());
}

}  // namespace fwdgrad::testing
