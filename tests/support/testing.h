// What the tests that use LibTorch share.
#pragma once

#include <cstdint>
#include <vector>

#include "fwdgrad/fwdgrad.h"
#include "support/catch.h"

namespace fwdgrad::testing {

namespace nn = torch::nn;

inline const std::vector<Distribution> kDistributions = {
    Distribution::kGaussian, Distribution::kRademacher, Distribution::kSphere,
    Distribution::kOrthogonal};

/// The largest difference, as a share of the largest expected value. NaN if either holds one.
inline double relative_gap(const at::Tensor& actual, const at::Tensor& expected) {
  REQUIRE(actual.sizes() == expected.sizes());
  const auto reference = expected.to(at::kCPU, at::kDouble);
  return ((actual.to(reference) - reference).abs().max() / reference.abs().max()).item<double>();
}

/// The oracle: the gradient by reverse-mode autograd, as one vector.
inline at::Tensor backprop(const Objective& objective, const std::vector<at::Tensor>& parameters) {
  return detail::flatten_and_join(torch::autograd::grad({objective()}, parameters));
}

inline at::Tensor flat_copy(const std::vector<at::Tensor>& tensors) {
  return detail::flatten_and_join(tensors).detach().clone();
}

/// How far the mean of `samples`, `[N, ...]`, is from `expected` at worst, in standard errors.
inline double worst_z_score(const at::Tensor& samples, const at::Tensor& expected) {
  const auto error = (samples.var(0) / samples.size(0)).sqrt();
  return ((samples.mean(0) - expected).abs() / (error + 1e-12)).max().item<double>();
}

/// An Mlp with a random batch. Its biases are not zero, so that a mistake with them shows.
struct Classifier {
  Mlp mlp;
  at::Tensor inputs;
  at::Tensor labels;

  Classifier(const std::vector<int64_t>& sizes, int64_t examples,
             Activation activation = Activation::kRelu, at::ScalarType dtype = at::kDouble)
      : mlp({.sizes = sizes, .activation = activation, .seed = 1}) {
    torch::manual_seed(2);
    for (const auto& parameter : mlp->parameters()) {
      parameter.detach().add_(torch::randn_like(parameter), 0.1);
    }
    mlp->to(dtype);
    inputs = torch::randn({examples, sizes.front()}).to(dtype);
    labels = torch::randint(sizes.back(), {examples}, at::kLong);
  }

  void move_to(at::Device device) {
    mlp->to(device);
    inputs = inputs.to(device);
    labels = labels.to(device);
  }

  [[nodiscard]] Objective objective() const { return mlp->cross_entropy(inputs, labels); }

  [[nodiscard]] Estimate estimate(const EstimatorOptions& options) const {
    return Estimator(*mlp, options).estimate(objective());
  }
};

/// Each kind of probe, with a sigma large enough to tell them apart.
inline Probe probe_number(int number) {
  const std::vector<Probe> probes = {Dual{}, Antithetic{.sigma = 0.1}, OneSided{.sigma = 0.1},
                                     Plain{.sigma = 0.1}};
  return probes.at(number);
}

inline void require_same_estimate(const Estimate& actual, const Estimate& expected,
                                  double tolerance) {
  REQUIRE(relative_gap(actual.slopes, expected.slopes) < tolerance);
  REQUIRE(relative_gap(actual.dense(), expected.dense()) < tolerance);
  REQUIRE(relative_gap(actual.loss, expected.loss) < tolerance);
}

/// Requires that the estimator is unbiased and has the variance that theory gives it, to 5 standard
/// errors. With the jackknife's 10 groups, chance alone goes past that once in 1,400 times.
inline void require_law(const Diagnosis& diagnosis, bool unbiased = true) {
  CAPTURE(diagnosis);
  const auto within = [](Measured measured, double expected) {
    return std::abs(measured.value - expected) <= 5 * measured.standard_error;
  };
  REQUIRE(within(diagnosis.variance, diagnosis.predicted_variance.value_or(-1)));
  REQUIRE(diagnosis.variance.standard_error < 0.1 * diagnosis.variance.value);
  REQUIRE(within(diagnosis.squared_bias, 0) == unbiased);
  REQUIRE((within(diagnosis.gain, 1) || !unbiased));
}

/// Sets LibTorch's thread count for as long as it lives.
class Threads {
 public:
  explicit Threads(int count) { torch::set_num_threads(count); }
  ~Threads() { torch::set_num_threads(before_); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

 private:
  int before_ = torch::get_num_threads();
};

}  // namespace fwdgrad::testing
