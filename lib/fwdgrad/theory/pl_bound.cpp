#include "fwdgrad/theory/pl_bound.h"

#include "fwdgrad/theory/require.h"

namespace fwdgrad::theory {

PlBound::PlBound(const PlOptions& options) : options_(options) {
  detail::require_positive("the smoothness", options.smoothness);
  detail::require(options.mu > 0 && options.mu <= options.smoothness,
                  "mu must be above 0 and at most the smoothness, ", options.smoothness,
                  ", but is ", options.mu);
  detail::require_variance(options.variance);
}

double PlBound::rate(double learning_rate) const {
  detail::require(learning_rate >= 0 && learning_rate <= limit(),
                  "the PL bound holds only for learning rates from 0 to 2 / (L (1 + c)) = ",
                  limit(), ", but this one is ", learning_rate);
  return 1 - (2 * options_.mu * learning_rate * (1 - (learning_rate / limit())));
}

double PlBound::limit() const { return 2 / (options_.smoothness * (1 + options_.variance)); }

Optimum PlBound::best() const { return {.learning_rate = limit() / 2, .rate = rate(limit() / 2)}; }

}  // namespace fwdgrad::theory
