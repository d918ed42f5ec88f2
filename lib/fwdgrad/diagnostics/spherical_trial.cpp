#include "fwdgrad/diagnostics/spherical_trial.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include <iomanip>
#include <sstream>

#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/runtime/key.h"
#include "fwdgrad/theory/spherical.h"

namespace fwdgrad {
namespace {

/// The four statistics, along the last dimension, from `count` estimates of the unit vector `g`:
/// from their sum, `[..., D]`, and the sum of their squared lengths, `[...]`.
at::Tensor statistics(const at::Tensor& g, const at::Tensor& sum, const at::Tensor& squares,
                      double count) {
  const auto mean = sum / count;
  const auto b = squares / count;
  const auto a = mean.matmul(g).clamp_min(0);
  const auto variance = (b - mean.square().sum(-1)).clamp_min(0) * (count / (count - 1));
  const auto learning_rate = (a / b).nan_to_num(0);
  return at::stack({(mean - g).square().sum(-1) - (variance / count), variance, learning_rate,
                    1 - (a * learning_rate)},
                   -1);
}

at::Tensor draw_estimates(const GradientEstimator& estimator, const at::Tensor& point,
                          int64_t samples) {
  constexpr const char* kCaller = "fwdgrad::spherical_trial: ";
  const auto x = point.clone().requires_grad_();
  const Objective loss = [x] { return 0.5 * x.square().sum(); };
  const auto estimates = point.new_empty({samples, point.size(0)});
  for (int64_t i = 0; i < samples; ++i) {
    const auto estimate = estimator(x, loss);
    TORCH_CHECK_VALUE(estimate.defined() && estimate.sizes() == point.sizes(), kCaller,
                      "the estimator must return a tensor of shape ", point.sizes(), ".");
    TORCH_CHECK_VALUE(x.allclose(point, /*rtol=*/0, /*atol=*/1e-9), kCaller,
                      "the estimator moved x, but must only return an estimate.");
    estimates[i].copy_(estimate.detach());
  }
  TORCH_CHECK_VALUE(estimates.isfinite().all().item<bool>(), kCaller,
                    "the estimator returned values that are not finite.");
  return estimates;
}

}  // namespace

SphericalTrialResult spherical_trial(const GradientEstimator& estimator,
                                     const SphericalTrialOptions& options) {
  TORCH_CHECK_VALUE(options.samples >= 10,
                    "fwdgrad::spherical_trial: samples must be at least 10, but is ",
                    options.samples, ".");
  const double plain =
      theory::variance_constant({.dimension = options.dimension, .population = options.population});
  const auto key = detail::Key{options.seed}.fold(detail::Purpose::kWeights);
  const auto g =
      detail::noise_tensor({.key = key.value}, 1, options.dimension, at::kCPU)[0].to(at::kDouble);
  g.div_(g.norm());

  const auto estimates = draw_estimates(estimator, g, options.samples);
  const auto squares = estimates.square().sum(1);
  const auto count = static_cast<double>(options.samples);
  const auto values = statistics(g, estimates.sum(0), squares.sum(), count);
  const auto left_out =
      statistics(g, estimates.sum(0) - estimates, squares.sum() - squares, count - 1);
  const auto measured = [&](int64_t i) {
    return detail::jackknife(values[i], left_out.select(1, i));
  };
  return {.squared_bias = measured(0),
          .variance_constant = measured(1),
          .best_learning_rate = measured(2),
          .best_rate = measured(3),
          .plain_variance_constant = plain,
          .plain_best = theory::Spherical({.variance = plain}).best().value_or(theory::Optimum{})};
}

std::ostream& operator<<(std::ostream& stream, const SphericalTrialResult& result) {
  std::ostringstream text;
  const auto row = [&](const char* name, const auto& value, const auto& error, const auto& plain) {
    text << std::left << std::setw(20) << name << std::right << std::setprecision(6)
         << std::setw(14) << value << std::setprecision(2) << std::setw(16) << error
         << std::setprecision(6) << std::setw(14) << plain << '\n';
  };
  const auto measured = [&](const char* name, Measured ours, double plain) {
    row(name, ours.value, ours.standard_error, plain);
  };
  row("", "measured", "standard error", "plain FG");
  measured("squared bias", result.squared_bias, 0);
  measured("variance constant", result.variance_constant, result.plain_variance_constant);
  measured("best learning rate", result.best_learning_rate, result.plain_best.learning_rate);
  measured("best rate", result.best_rate, result.plain_best.rate);
  return stream << text.str();
}

}  // namespace fwdgrad
