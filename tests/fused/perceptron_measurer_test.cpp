#include <limits>

#include "support/simd_targets.h"
#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

void require_backends_agree(const Classifier& problem, EstimatorOptions options, double tolerance) {
  options.reduced_draw = false;
  // Targets without fused multiply-add round the noise differently, so each has its own reference.
  on_each_simd_target([&] {
    options.backend = Backend::kTorch;
    const auto expected = problem.estimate(options);
    options.backend = Backend::kFused;
    require_same_estimate(problem.estimate(options), expected, tolerance);
  });
}

}  // namespace

TEST_CASE("The fused backend matches the torch backend on the same noise", "[fused]") {
  const auto activation =
      GENERATE(Activation::kRelu, Activation::kElu, Activation::kTanh, Activation::kGelu);
  const auto distribution = GENERATE(from_range(kDistributions));
  const int probe = GENERATE(range(0, 4));
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  CAPTURE(activation, distribution, probe, dtype);
  // In float32, a difference of losses near 1 over a span of 0.1 is good to about 1e-6.
  require_backends_agree(
      Classifier({11, 53, 50, 4}, 19, activation, dtype),
      {.population = 5, .probe = probe_number(probe), .distribution = distribution},
      dtype == at::kDouble ? 1e-11 : 1e-4);
}

TEST_CASE("The fused backend is right at the edges of its tiles and vectors", "[fused]") {
  using Sizes = std::vector<int64_t>;
  const auto sizes = GENERATE(Sizes{3, 2}, Sizes{1, 1, 2}, Sizes{5, 48, 7}, Sizes{17, 97, 13},
                              Sizes{4, 3, 101, 49, 60});
  const int64_t examples = GENERATE(1, 16, 33, 100);
  const int probe = GENERATE(0, 1);
  CAPTURE(sizes, examples, probe);
  require_backends_agree(Classifier(sizes, examples, Activation::kElu),
                         {.population = 3, .probe = probe_number(probe)}, 1e-11);
}

TEST_CASE("The fused backend is right on long inputs, which it does not transpose", "[fused]") {
  const int64_t examples = GENERATE(1, 19);
  const auto activation = GENERATE(Activation::kRelu, Activation::kTanh);
  const int probe = GENERATE(range(0, 4));
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  CAPTURE(examples, activation, probe, dtype);
  Classifier problem({643, 53, 4}, examples, activation, dtype);
  if (GENERATE(false, true)) {
    problem.inputs = problem.inputs.t().contiguous().t();
  }
  require_backends_agree(
      problem,
      {.population = 5, .probe = probe_number(probe), .distribution = kDistributions[probe % 2]},
      dtype == at::kDouble ? 1e-11 : 1e-4);
}

TEST_CASE("The kernels perturb activations as the torch backend does", "[fused]") {
  using Sizes = std::vector<int64_t>;
  const auto sizes = GENERATE(Sizes{1, 1, 2}, Sizes{5, 197, 7}, Sizes{4, 3, 101, 49, 20});
  const int64_t examples = GENERATE(2, 12, 29);
  const auto activation = GENERATE(Activation::kRelu, Activation::kTanh);
  const int probe = GENERATE(range(0, 4));
  const auto dtype = GENERATE(at::kDouble, at::kFloat);
  CAPTURE(sizes, examples, activation, probe, dtype);
  require_backends_agree(Classifier(sizes, examples, activation, dtype),
                         {.population = 3,
                          .probe = probe_number(probe),
                          .distribution = kDistributions[probe % 2],
                          .perturb = Perturb::kActivations},
                         dtype == at::kDouble ? 1e-11 : 1e-4);
}

TEST_CASE("A logit of minus infinity rules out its class", "[fused]") {
  const Classifier problem({6, 5, 3}, 19, Activation::kRelu, GENERATE(at::kDouble, at::kFloat));
  problem.labels.clamp_max_(1);
  problem.mlp->parameters().back().data()[2] = -std::numeric_limits<double>::infinity();
  const EstimatorOptions options{.population = 3,
                                 .probe = probe_number(GENERATE(0, 1)),
                                 .perturb = GENERATE(Perturb::kWeights, Perturb::kActivations)};
  REQUIRE(problem.estimate(options).failures() == 0);
  require_backends_agree(problem, options, 1e-4);
}

TEST_CASE("The fused backend takes strided inputs and labels", "[fused]") {
  Classifier problem({6, 5, 3}, 32);
  problem.inputs = problem.inputs.t().contiguous().t().slice(0, 0, 32, 2);
  problem.labels = problem.labels.slice(0, 0, 32, 2);
  require_backends_agree(problem, {.population = 3}, 1e-11);
}

TEST_CASE("The fused backend refuses layers that no longer fit each other", "[fused]") {
  const Classifier problem({6, 5, 3}, 4);
  const auto objective = problem.objective();
  const auto changed = problem.mlp->parameters()[GENERATE(1, 2, 3)];
  changed.set_data(GENERATE(true, false) ? changed.slice(-1, 1) : changed.to(at::kFloat));
  REQUIRE_THROWS_AS(Estimator(*problem.mlp).estimate(objective), c10::ValueError);
}

TEST_CASE("One seed and thread count give the same bits", "[fused]") {
  const Classifier problem({100, 64, 10}, 30, Activation::kRelu, at::kFloat);
  const EstimatorOptions options{.population = 25,
                                 .probe = probe_number(GENERATE(0, 1)),
                                 .backend = GENERATE(Backend::kFused, Backend::kTorch),
                                 .reduced_draw = GENERATE(true, false)};
  const auto with_threads = [&](int count) {
    const Threads threads(count);
    return problem.estimate(options);
  };
  const auto first = with_threads(3);
  for (int repeat = 0; repeat < 5; ++repeat) {
    REQUIRE(with_threads(3).dense().equal(first.dense()));
  }
  require_same_estimate(with_threads(1), first, 1e-4);
}

TEST_CASE("A NaN in the batch fails every member, and moves nothing", "[fused]") {
  const auto activation = GENERATE(Activation::kRelu, Activation::kElu, Activation::kTanh);
  const Classifier problem({40, 20, 3}, 6, activation, at::kFloat);
  problem.inputs[2][3] = std::nan("");
  const auto estimate = problem.estimate({.population = 8,
                                          .probe = probe_number(GENERATE(0, 1)),
                                          .reduced_draw = GENERATE(true, false)});
  REQUIRE(estimate.loss.isnan().item<bool>());
  REQUIRE(estimate.failures() == 8);
  REQUIRE(estimate.dense().eq(0).all().item<bool>());
}

}  // namespace fwdgrad::testing
