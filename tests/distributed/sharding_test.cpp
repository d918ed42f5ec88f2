#include <map>

#include "fwdgrad/distributed/mpi.h"
#include "support/guesses.h"
#include "support/own_parts.h"
#include "support/simd_targets.h"
#include "support/stock_models.h"

namespace fwdgrad::testing {
namespace {

/// In float64 only the order of sums differs, and ES divides that by its sigma of 0.1.
constexpr double kRounding = 1e-10;

Sharding each_sharding() {
  return {.communicator = mpi_world(), .exchange = GENERATE(Exchange::kSums, Exchange::kSlopes)};
}

void require_same_bits_on_all(const at::Tensor& tensor, const Sharding& sharding) {
  const auto values = tensor.contiguous();
  const std::string own(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  const auto all = sharding.communicator->gather(own);
  REQUIRE(std::ranges::count(all, own) == std::ssize(all));
}

/// Takes two estimates, so that a guess or a guide has learned something, and returns the second.
Estimate require_as_one_process(const nn::Module& module, const Objective& objective,
                                const std::function<EstimatorOptions()>& make_options,
                                const Sharding& sharding) {
  EstimatorOptions options = make_options();
  CAPTURE(options.population, options.probe.index(), options.backend, sharding.exchange);
  options.sharding = sharding;
  Estimator shared(module, options);
  Estimator alone(module, make_options());
  Estimate actual;
  for (int step = 0; step < 2; ++step) {
    actual = shared.estimate(objective);
    const Estimate expected = alone.estimate(objective);
    REQUIRE(relative_gap(actual.dense(), expected.dense()) < kRounding);
    REQUIRE(relative_gap(actual.loss, expected.loss) < kRounding);
    REQUIRE(actual.slopes.sizes() == expected.slopes.sizes());
    REQUIRE(actual.slopes.allclose(expected.slopes, kRounding, kRounding, /*equal_nan=*/true));
    require_same_bits_on_all(actual.dense(), sharding);
    require_same_bits_on_all(actual.loss, sharding);
  }
  return actual;
}

/// Each has guesses of its own.
std::map<std::string, EstimatorOptions> combinations() {
  const Antithetic es{.sigma = 0.1};
  const auto guess = [] { return guess_named("bootstrapped", 0.5); };
  const auto oracle = [] { return guess_named("synthetic", 0.5); };
  return {
      {"FG", {}},
      {"antithetic", {.probe = es}},
      {"one-sided", {.probe = probe_number(2)}},
      {"plain", {.probe = probe_number(3)}},
      {"signs", {.distribution = Distribution::kRademacher}},
      {"sphere", {.probe = es, .distribution = Distribution::kSphere}},
      {"orthogonal", {.distribution = Distribution::kOrthogonal}},
      {"looped", {.probe = es, .batched = false}},
      {"chunks", {.chunk_size = 2}},
      {"ranks", {.probe = es, .rule = CentredRanks{}}},
      {"projection", {.rule = Projection{}}},
      {"Gauss-Newton", {.rule = GaussNewton{}}},
      {"Gauss-Newton by ES", {.probe = es, .rule = GaussNewton{}}},
      {"guess", {.guess = guess()}},
      {"guess, projected", {.guess = guess(), .rule = Projection{}}},
      {"guess, low rank", {.guess = guess(), .rank = 1}},
      {"guess alone", {.guess = oracle(), .guess_use = GuessAlone{}}},
      {"along a guess", {.probe = es, .guess = oracle(), .guess_use = AlongGuess{}}},
      {"guide", {.probe = es, .guide = Guide{}}},
      {"own noise", {.noise = std::make_shared<GrowingScales>()}},
      {"own noise, with a guess", {.guess = guess(), .noise = std::make_shared<GrowingScales>()}},
      {"own rule", {.probe = es, .rule = std::make_shared<Standardised>()}},
      {"own rule, and noise that learns",
       {.probe = es,
        .rule = std::make_shared<Standardised>(),
        .noise = std::make_shared<AdaptiveScales>()}},
      {"low rank", {.rank = 2}},
      {"low rank, ranked", {.probe = es, .rule = CentredRanks{}, .rank = 1}},
      {"activations", {.perturb = Perturb::kActivations}},
      {"activations by ES", {.probe = es, .perturb = Perturb::kActivations}},
      {"activations, projected", {.rule = Projection{}, .perturb = Perturb::kActivations}},
      {"activations, learned",
       {.guess = std::make_shared<LearnedSyntheticGuess>(LearnedSyntheticGuessOptions{}),
        .perturb = Perturb::kActivations}},
      {"fused: range", {.perturb = Perturb::kRange}},
      {"fused: transpose", {.perturb = Perturb::kTranspose}},
      {"fused: split batch", {.rank = 1, .split_batch = true}},
      {"fused: split batch by ES", {.probe = es, .rank = 1, .split_batch = true}},
  };
}

}  // namespace

TEST_CASE("Every combination of parts gives one process's estimate", "[mpi]") {
  const Sharding sharding = each_sharding();
  const Classifier problem({6, 5, 4, 3}, 10, Activation::kTanh);
  for (const auto& combination : combinations()) {
    const std::string& name = combination.first;
    CAPTURE(name);
    for (const Backend backend : {Backend::kFused, Backend::kTorch}) {
      // One leaves ranks without a member, and neither 2 nor 3 ranks divide five.
      for (const int64_t population : {1, 5}) {
        const auto options = [&] {
          EstimatorOptions result = combinations().at(name);
          result.backend = backend;
          result.population = population;
          return result;
        };
        if (backend == Backend::kFused || !name.starts_with("fused")) {
          require_as_one_process(*problem.mlp, problem.objective(), options, sharding);
        }
      }
    }
  }
}

TEST_CASE("No combination of parts runs on each rank alone", "[mpi]") {
  const auto world = mpi_world();
  if (world->size() == 1) {
    SKIP("it takes two ranks");
  }
  const Classifier problem({6, 5, 3}, 10);
  for (auto [name, options] : combinations()) {
    CAPTURE(name);
    options.seed = world->rank();
    options.sharding.communicator = world;
    REQUIRE_THROWS_WITH(problem.estimate(options), ContainsSubstring("its seed"));
  }
}

TEST_CASE("Ranks share a large layer's clean pass, once they agree on its shape", "[mpi]") {
  const Sharding sharding = each_sharding();
  // Each is over 30 million multiplications, and only the longer inputs are not transposed.
  const int64_t inputs = GENERATE(600, 650);
  const Classifier problem({inputs, 511, 3}, 100);
  require_as_one_process(
      *problem.mlp, problem.objective(), [] { return EstimatorOptions{.population = 2}; },
      sharding);
  if (sharding.communicator->size() > 1) {
    const Classifier own({inputs, sharding.communicator->rank() == 0 ? 511 : 7, 3}, 100);
    REQUIRE_THROWS_WITH(own.estimate({.population = 2, .sharding = sharding}),
                        ContainsSubstring("its weights"));
  }
}

TEST_CASE("Ranks with different vector widths share a clean pass", "[mpi]") {
  const Sharding sharding = each_sharding();
  // Vectors of 4, 8 and 16 pad 100 examples to 100, 104 and 112, and 490 units reach 30 million
  // multiplications only with that padding.
  const Classifier problem({600, GENERATE(490, 511), 3}, 100);
  const auto expected = problem.estimate({.population = 2});
  const auto check = [&] {
    require_same_estimate(problem.estimate({.population = 2, .sharding = sharding}), expected,
                          1e-4);
  };
  if (sharding.communicator->rank() == 0) {
    on_each_simd_target(check);
  } else {
    int targets = 0;
    on_each_simd_target([&] { ++targets; });
    for (int i = 0; i < targets; ++i) {
      check();
    }
  }
}

TEST_CASE("The reduced draw adds its residual once", "[mpi]") {
  const Sharding sharding = each_sharding();
  // FG reduces the second layer too. The lift's rows do not divide among the ranks, and a width of
  // 2 leaves one without any.
  const int64_t width = GENERATE(2, 31);
  const Classifier problem({40, width, 29, 3}, 4);
  for (const int probe : {0, 1}) {
    const auto options = [&] {
      return EstimatorOptions{.population = 19, .probe = probe_number(probe)};
    };
    REQUIRE(
        require_as_one_process(*problem.mlp, problem.objective(), options, sharding).reduced_draw);
  }
}

TEST_CASE("Ranks share the reduced draw with a guess", "[mpi]") {
  const Sharding sharding = each_sharding();
  const Classifier problem({80, 31, 29, 3}, 4);
  const auto guess = torch::randn_like(flat_copy(problem.mlp->parameters()));
  const auto options = [&] {
    return EstimatorOptions{.population = 19, .guess = fixed_guess(guess)};
  };
  REQUIRE(
      require_as_one_process(*problem.mlp, problem.objective(), options, sharding).reduced_draw);

  // One rank that asks for the directions makes all of them draw densely.
  Estimator estimator(*problem.mlp,
                      {.population = 19, .guess = fixed_guess(guess), .sharding = sharding});
  if (sharding.communicator->rank() == 0) {
    std::ignore = estimator.directions();
  }
  REQUIRE_FALSE(estimator.estimate(problem.objective()).reduced_draw);
}

TEST_CASE("Ranks share a closure that is a perceptron", "[mpi]") {
  const Classifier problem({80, 31, 29, 3}, 4);
  const auto loss = [objective = problem.objective()] { return objective(); };
  const auto options = [] { return EstimatorOptions{.population = 19}; };
  const auto estimate = require_as_one_process(*problem.mlp, loss, options, each_sharding());
  REQUIRE(estimate.backend == Backend::kFused);
  REQUIRE(estimate.reduced_draw);
}

TEST_CASE("Ranks share the reduced draw of any closure", "[mpi]") {
  const Sharding sharding = each_sharding();
  torch::manual_seed(0);
  nn::Sequential net(nn::Embedding(40, 48), nn::Linear(48, 40), nn::SiLU(), nn::Linear(40, 30));
  net->to(at::kDouble);
  const auto tokens = torch::tensor({3, 9, 3, 21});
  const Objective loss = [&] { return net->forward(tokens).sin().mean(); };
  for (const int probe : {0, 1}) {
    const auto options = [&] {
      return EstimatorOptions{.population = 25,
                              .probe = probe_number(probe),
                              .guess = guess_named("bootstrapped", 0.5)};
    };
    REQUIRE(require_as_one_process(*net, loss, options, sharding).reduced_draw);
  }
}

TEST_CASE("Dropout, buffers and parameters outside the layers are shared rightly", "[mpi]") {
  const Sharding sharding = each_sharding();
  for (const char* name : {"dropout", "norms"}) {
    CAPTURE(name);
    const StockModel model = stock_model(name);
    for (const Perturb perturb : {Perturb::kWeights, Perturb::kActivations}) {
      const auto options = [&] { return EstimatorOptions{.population = 2, .perturb = perturb}; };
      require_as_one_process(*model.module, model.loss(), options, sharding);
    }
    // With no seed inside the loss, a rank that has no member must move its generator on too.
    Estimator estimator(*model.module, {.sharding = sharding});
    estimator.estimate([&] { return model.output().sum(); });
    require_same_bits_on_all(torch::rand(3), sharding);
  }
}

TEST_CASE("Each problem leaves out its own failed members, whichever rank had them", "[mpi]") {
  nn::Module module;
  const auto x = module.register_parameter("x", torch::full({3, 2}, 0.08, at::kDouble));
  const auto options = [] {
    return EstimatorOptions{.population = 20, .probe = probe_number(1), .problem_dims = 1};
  };
  EstimatorOptions shared = options();
  shared.sharding = each_sharding();
  const auto loss = [&] { return x.sqrt().sum(-1); };
  const Estimate expected = Estimator(module, options()).estimate(loss);
  const Estimate actual = Estimator(module, shared).estimate(loss);
  REQUIRE(expected.failures() > 10);
  REQUIRE(actual.failures() == expected.failures());
  REQUIRE(relative_gap(actual.dense(), expected.dense()) < kRounding);
}

TEST_CASE("A rank evaluates only its own members", "[mpi]") {
  const Sharding sharding = each_sharding();
  const auto x = torch::ones(3, at::kBFloat16);
  int64_t calls = 0;
  Estimator({x},
            {.population = 6, .probe = probe_number(1), .batched = false, .sharding = sharding})
      .estimate([&] {
        ++calls;
        return x.square().sum();
      });
  // The first step of ES takes three more, to check that the loss repeats and to audit it.
  REQUIRE(calls == 3 + (12 / sharding.communicator->size()));
}

TEST_CASE("Training in float32 keeps the ranks' weights identical", "[mpi]") {
  const Sharding sharding = each_sharding();
  const Classifier problem({40, 30, 3}, 4, Activation::kRelu, at::kFloat);
  const auto before = problem.objective()().item<double>();
  Estimator estimator(*problem.mlp, {.population = 7, .sharding = sharding});
  optim::Adam adam(problem.mlp->parameters(), 1e-2);
  for (int step = 0; step < 50; ++step) {
    adam.zero_grad();
    estimator.backward(problem.objective());
    adam.step();
  }
  REQUIRE(problem.objective()().item<double>() < before / 2);
  require_same_bits_on_all(flat_copy(problem.mlp->parameters()), sharding);
}

TEST_CASE("LeanES, BFG, the simulation and a diagnosis are as in one process", "[mpi]") {
  const Sharding sharding = each_sharding();
  const auto outcome = [](const Sharding& chosen) {
    const Classifier problem({6, 5, 3}, 4);
    const auto objective = problem.objective();
    optim::LeanES(*problem.mlp, 0.1,
                  {.population = 5, .probe = probe_number(1), .sharding = chosen})
        .descend(objective);
    optim::LeanES(*problem.mlp, 0.1,
                  {.population = 5, .perturb = Perturb::kActivations, .sharding = chosen})
        .descend(objective);
    optim::BFG bfg(*problem.mlp, 0.1,
                   {.population = 5, .guess = guess_named("bias", 0.5), .sharding = chosen});
    bfg.descend(objective);
    bfg.descend(objective);
    const auto simulated =
        problem.estimate({.population = 5, .backend = Backend::kSimulated, .sharding = chosen});
    const Estimator estimator(*problem.mlp, {.population = 5, .sharding = chosen});
    const double cosine = diagnose(estimator, objective, {.samples = 10}).cosine.value;
    return torch::cat({flat_copy(problem.mlp->parameters()), simulated.dense(),
                       torch::tensor({cosine}, at::kDouble)});
  };
  const auto actual = outcome(sharding);
  REQUIRE(relative_gap(actual, outcome({})) < kRounding);
  require_same_bits_on_all(actual, sharding);
}

}  // namespace fwdgrad::testing
