// Identities that hold for any shapes, dtype, chunk size and thread count. Each seed draws a case.
#include <random>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

class RandomCase {
 public:
  explicit RandomCase(int seed) : random_(seed) {}

  /// By remainder, since the standard's distributions differ between libraries.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }

  template <typename Value>
  Value one_of(const std::vector<Value>& values) {
    return values[between(0, std::ssize(values) - 1)];
  }

  std::vector<int64_t> sizes(int64_t count, int64_t least, int64_t most) {
    std::vector<int64_t> result(count);
    std::ranges::generate(result, [&] { return between(least, most); });
    return result;
  }

  Classifier classifier(at::ScalarType dtype) {
    const auto layers = sizes(between(2, 5), 3, 40);
    const int64_t examples = between(1, 20);
    return {layers, examples,
            one_of<Activation>(
                {Activation::kRelu, Activation::kElu, Activation::kTanh, Activation::kGelu}),
            dtype};
  }

  EstimatorOptions options() {
    return {.population = between(1, 9),
            .probe = probe_number(static_cast<int>(between(0, 2))),
            .distribution = one_of(kDistributions),
            .seed = random_(),
            .reduced_draw = false};
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace

TEST_CASE("Backend, chunks, budget and threads change an estimate only by rounding",
          "[estimator][property]") {
  const int seed = GENERATE(range(0, 150));
  CAPTURE(seed);
  RandomCase random(seed);
  const auto dtype = random.one_of<at::ScalarType>({at::kFloat, at::kDouble});
  const auto problem = random.classifier(dtype);
  auto options = random.options();
  if (options.distribution == Distribution::kGaussian ||
      options.distribution == Distribution::kRademacher) {
    options.perturb = random.one_of<Perturb>({Perturb::kWeights, Perturb::kActivations});
    options.rank = options.perturb == Perturb::kWeights ? random.between(0, 2) : 0;
  }
  auto plain = options;
  plain.backend = Backend::kTorch;
  plain.batched = false;
  const auto expected = problem.estimate(plain);

  options.backend = random.one_of<Backend>({Backend::kFused, Backend::kTorch});
  options.chunk_size = random.between(0, 4);
  options.memory_budget = random.one_of<int64_t>({0, 1, 100'000});
  const Threads threads(static_cast<int>(random.between(1, 4)));
  // ES in float32 loses about 1e-7 / sigma of the loss, and a lone slope may be small beside that.
  require_same_estimate(problem.estimate(options), expected, dtype == at::kDouble ? 1e-10 : 1e-3);
}

TEST_CASE("Tensors of any shape, stride and dtype get their own share of the estimate",
          "[estimator][property]") {
  const int seed = GENERATE(range(0, 100));
  CAPTURE(seed);
  RandomCase random(seed);
  torch::manual_seed(seed);
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  double epsilon = 1e-12;
  for (int64_t left = random.between(1, 4); left > 0; --left) {
    const auto [dtype, rounding] = random.one_of<std::pair<at::ScalarType, double>>(
        {{at::kDouble, 1e-12}, {at::kFloat, 1e-6}, {at::kHalf, 1e-3}, {at::kBFloat16, 8e-3}});
    const auto values = torch::randn(random.sizes(random.between(0, 3), 1, 6)).to(dtype);
    weights.push_back(random.between(0, 1) == 0 ? values : values.transpose(0, -1).detach());
    gradients.push_back(torch::randn(weights.back().sizes(), at::kDouble));
    epsilon = std::max(epsilon, rounding);
  }
  const auto loss = [&] {
    auto sum = torch::zeros({}, at::kDouble);
    for (size_t i = 0; i < weights.size(); ++i) {
      sum = sum + (weights[i].to(at::kDouble) * gradients[i]).sum();
    }
    return sum;
  };
  const Threads threads(static_cast<int>(random.between(1, 4)));
  Estimator estimator(weights, {.population = random.between(1, 9),
                                .distribution = random.one_of<Distribution>(
                                    {Distribution::kGaussian, Distribution::kRademacher}),
                                .batched = random.between(0, 1) == 0,
                                .chunk_size = random.between(0, 4)});
  const auto directions = estimator.directions()->dense().to(at::kDouble);
  const auto slopes = directions.mv(flat_copy(gradients));

  const auto estimate = estimator.backward(loss);
  // The slopes are sums whose terms may cancel, so rounding is measured against the terms.
  const auto terms = directions.abs().mv(flat_copy(gradients).abs()).max().item<double>();
  REQUIRE((estimate.slopes - slopes).abs().max().item<double>() < epsilon * terms);
  const auto mean = directions.t().mv(slopes) / slopes.size(0);
  REQUIRE((estimate.dense() - mean).abs().max().item<double>() < 10 * epsilon * terms);
  for (const auto& weight : weights) {
    REQUIRE(weight.grad().sizes() == weight.sizes());
    REQUIRE(weight.grad().scalar_type() == weight.scalar_type());
  }
}

TEST_CASE("Accumulating over the parts of a batch gives the whole batch's estimate",
          "[estimator][property]") {
  const int seed = GENERATE(range(0, 20));
  CAPTURE(seed);
  RandomCase random(seed);
  const auto problem = random.classifier(at::kDouble);
  const auto options = random.options();
  const auto whole = problem.estimate(options);

  Estimator estimator(*problem.mlp, options);
  const int64_t examples = problem.inputs.size(0);
  for (const auto& part : torch::arange(examples).chunk(random.between(1, 4))) {
    estimator.set_step(0);  // Else each part has directions of its own, which is better.
    estimator.backward([&] {
      return problem.mlp->cross_entropy(problem.inputs.index({part}),
                                        problem.labels.index({part}))() *
             part.size(0) / examples;
    });
  }
  std::vector<at::Tensor> grads;
  for (const auto& parameter : problem.mlp->parameters()) {
    grads.push_back(parameter.grad());
  }
  REQUIRE(relative_gap(flat_copy(grads), whole.dense()) < 1e-10);
}

}  // namespace fwdgrad::testing
