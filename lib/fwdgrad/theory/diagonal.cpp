#include "fwdgrad/theory/diagonal.h"

#include <algorithm>

#include "fwdgrad/theory/require.h"
#include "fwdgrad/theory/search.h"

namespace fwdgrad::theory {

Diagonal::Diagonal(const DiagonalOptions& options)
    : eigenvalues_(options.eigenvalues),
      moments_(fourth_moments({.distribution = options.distribution,
                               .dimension = std::ssize(options.eigenvalues),
                               .population = options.population})) {
  for (const double eigenvalue : eigenvalues_) {
    detail::require(std::isfinite(eigenvalue) && eigenvalue >= 0,
                    "eigenvalues must be finite and not negative, but one is ", eigenvalue);
  }
  detail::require_positive("the largest eigenvalue", std::ranges::max(eigenvalues_));
}

double Diagonal::own_gap(double step) const {
  return step * (2 - (step * (1 + moments_.v - moments_.w)));
}

// The map is a diagonal matrix plus one of rank one, so its top eigenvalue solves a secular
// equation.
bool Diagonal::gap_exceeds(double learning_rate, double gap) const {
  double sum = 0;
  for (const double eigenvalue : eigenvalues_) {
    if (eigenvalue > 0) {
      const double step = learning_rate * eigenvalue;
      const double room = own_gap(step) - gap;
      if (room <= 0) {
        return false;
      }
      sum += moments_.u * step * step / room;
    }
  }
  return sum < 1;
}

double Diagonal::gap(double learning_rate) const {
  detail::require_positive("the learning rate", learning_rate);
  // No eigenvalue of the map is above its largest row sum.
  const double step = learning_rate * std::ranges::max(eigenvalues_);
  const auto dimension = static_cast<double>(eigenvalues_.size());
  const double lowest = -1 - (step * step * (1 + moments_.v + (moments_.u * dimension)));
  return detail::boundary(lowest, 1.0, [&](double gap) { return gap_exceeds(learning_rate, gap); });
}

double Diagonal::stability_limit() const {
  // Noise can only lower the limit of exact gradient descent.
  return detail::boundary(0.0, 2 / std::ranges::max(eigenvalues_),
                          [&](double learning_rate) { return gap_exceeds(learning_rate, 0); });
}

Optimum Diagonal::best() const {
  const double learning_rate =
      detail::argmax_below(stability_limit(), [&](double value) { return gap(value); });
  return {.learning_rate = learning_rate, .rate = rate(learning_rate)};
}

double Diagonal::expected_loss(double learning_rate, int64_t steps,
                               std::span<const double> start) const {
  detail::require_positive("the learning rate", learning_rate);
  detail::require_steps(steps);
  detail::require(start.size() == eigenvalues_.size(), "the start must have ", eigenvalues_.size(),
                  " coordinates, but has ", start.size());
  std::vector<double> squares(start.size());
  std::ranges::transform(start, squares.begin(), [](double x) { return x * x; });
  const auto weighted_sum = [&](const auto& weight) {
    return std::transform_reduce(
        squares.begin(), squares.end(), eigenvalues_.begin(), 0.0, std::plus{},
        [&](double square, double eigenvalue) { return weight(eigenvalue) * square; });
  };

  for (int64_t step = 0; step < steps; ++step) {
    const double shared = moments_.u * learning_rate * learning_rate *
                          weighted_sum([](double eigenvalue) { return eigenvalue * eigenvalue; });
    if (std::isinf(shared)) {
      return shared;
    }
    for (size_t i = 0; i < squares.size(); ++i) {
      squares[i] = ((1 - own_gap(learning_rate * eigenvalues_[i])) * squares[i]) + shared;
    }
  }
  const double loss = weighted_sum([](double eigenvalue) { return eigenvalue / 2; });
  return std::isnan(loss) ? HUGE_VAL : loss;  // After an overflow.
}

}  // namespace fwdgrad::theory
