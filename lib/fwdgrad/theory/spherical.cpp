#include "fwdgrad/theory/spherical.h"

#include <algorithm>

#include "fwdgrad/theory/recurrence.h"
#include "fwdgrad/theory/require.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::theory {
namespace {

using detail::Real;
using detail::Recurrence;
using detail::Step;

Recurrence recurrence_of(const SphericalOptions& options, double learning_rate) {
  detail::require_positive("the learning rate", learning_rate);
  const Real a = learning_rate;
  const Real b = options.beta;
  const auto with = [&](Step drift, Step noise) {
    return Recurrence{.drift = drift, .noise = noise, .variance = options.variance};
  };
  // What the mean step follows: g with no m, g with m averaging it, or that average.
  const Step memoryless{.p = -a, .s = -1};
  const Step direct{.p = -a, .r = b, .s = -b};
  const Step averaged{.p = -a * b, .q = -a * (1 - b), .r = b, .s = -b};
  switch (options.method) {
    case Method::kForwardGradient:
      return with(memoryless, {.p = -a});
    case Method::kMomentum:
      return with(averaged, {.p = -a * b, .r = b});
    case Method::kBootstrappedControl:
      return with(direct, {.p = -a, .q = a, .r = b});
    case Method::kBiasControl:
      return with(direct, {.p = -a, .q = a, .r = b, .s = -b});
    case Method::kSyntheticControl:
      return with(direct, {.p = -a * (1 - b), .q = a * (1 - b)});
    case Method::kSynthetic:
      return with(averaged, {});
    default:
      return with(memoryless, {});
  }
}

constexpr int64_t kSamples = 4096;
constexpr int64_t kMaxSteps = int64_t{1} << 60;
constexpr int64_t kMaxPopulation = int64_t{1} << 53;

/// The last step up to `last` at which the loss is above `target`. It is above it at step 0.
int64_t last_step_above(const Recurrence& recurrence, double target, int64_t last) {
  for (int64_t first = 0;;) {
    const int64_t stride = 1 + ((last - first) / (kSamples + 1));
    int64_t step = last;
    while (step > first && recurrence.squared_length(step) <= target) {
      step = std::max(first, step - stride);
    }
    if (stride == 1 || step == last) {
      return step;
    }
    first = step;
    last = std::min(last, step + stride);
  }
}

}  // namespace

bool is_random(Method method) {
  return method != Method::kBackprop && method != Method::kSynthetic && method != Method::kBiased;
}

bool uses_beta(Method method) {
  return method != Method::kBackprop && method != Method::kForwardGradient &&
         method != Method::kBiased;
}

Spherical::Spherical(const SphericalOptions& options) : options_(options) {
  if (!is_random(options.method)) {
    options_.variance = 0;
  }
  detail::require_variance(options_.variance);
  detail::require(!uses_beta(options.method) || (options.beta > 0 && options.beta <= 1),
                  "beta must be above 0 and at most 1, but is ", options.beta);
}

double Spherical::rate(double learning_rate) const {
  return static_cast<double>(recurrence_of(options_, learning_rate).radius().value);
}

double Spherical::gap(double learning_rate) const {
  return static_cast<double>(recurrence_of(options_, learning_rate).radius().gap);
}

double Spherical::stability_limit() const {
  // No method is stable past the synthetic gradient's limit, which is below 4 / beta.
  const double ceiling = 4 / (uses_beta(options_.method) ? options_.beta : 1);
  // Below this, noise is too weak to matter, so a method that is unstable here always is.
  const double floor = 1e-9 / ((1 + options_.variance) * (1 + options_.variance));
  const auto stable = [&](double learning_rate) { return gap(learning_rate) > 0; };
  return stable(floor) ? std::nextafter(detail::boundary(floor, ceiling, stable), ceiling) : 0;
}

std::optional<Optimum> Spherical::best() const {
  const double limit = stability_limit();
  if (limit == 0) {
    return std::nullopt;
  }
  // With no noise a range of rates may tie, and 1 is always among them.
  double learning_rate = 1;
  if (options_.method == Method::kForwardGradient) {
    learning_rate = 1 / (1 + options_.variance);
  } else if (!recurrence_of(options_, 1).deterministic()) {
    learning_rate = detail::argmax_below(limit, [&](double value) { return gap(value); });
  }
  return Optimum{.learning_rate = learning_rate, .rate = rate(learning_rate)};
}

double Spherical::expected_loss_ratio(double learning_rate, int64_t steps) const {
  detail::require_steps(steps);
  return static_cast<double>(recurrence_of(options_, learning_rate).squared_length(steps));
}

std::optional<int64_t> Spherical::steps_to_reach(double learning_rate, double target) const {
  detail::require(target > 0 && target < 1,
                  "the target is a share of the first loss, above 0 and below 1, but is ", target);
  const auto recurrence = recurrence_of(options_, learning_rate);
  const Real gap = recurrence.radius().gap;
  if (gap * kMaxSteps < 4) {
    return std::nullopt;
  }
  // A dip cannot last through the second half of a span longer than the slowest decay.
  for (auto span = static_cast<int64_t>(4 / gap); span <= 2 * kMaxSteps; span *= 2) {
    const int64_t step = last_step_above(recurrence, target, span);
    if (step < span / 2) {
      return step + 1;
    }
  }
  return std::nullopt;
}

std::optional<int64_t> population_needed(const RateGoal& goal) {
  detail::require(goal.rate >= 0 && goal.rate < 1,
                  "the wanted rate must be from 0 to below 1, but is ", goal.rate);
  detail::require(!goal.intrinsic_dimension || goal.method == Method::kForwardGradient,
                  "only plain FG has a formula for an intrinsic dimension");
  const auto reaches = [&](int64_t population) {
    const double variance = variance_constant(
        {.distribution = goal.distribution, .dimension = goal.dimension, .population = population},
        goal.intrinsic_dimension);
    const auto best =
        Spherical({.method = goal.method, .variance = variance, .beta = goal.beta}).best();
    // A goal that is met exactly must not be lost to rounding.
    return best && best->rate <= goal.rate * (1 + 4e-16);
  };
  const int64_t most =
      goal.distribution == Distribution::kOrthogonal ? goal.dimension : kMaxPopulation;
  return reaches(most) ? std::optional(detail::boundary(most, int64_t{0}, reaches)) : std::nullopt;
}

}  // namespace fwdgrad::theory
