// All that one estimate depends on.
#pragma once

#include <vector>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/estimator/options.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad {

class Estimator;

namespace detail {

struct Task {
  EstimatorOptions options;
  /// Those that are trainable.
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> buffers;
  Sampler sampler;

  /// Null if the losses come from outside.
  const Closure* loss = nullptr;
  /// Null unless the objective shows them.
  const PerceptronBatch* perceptron = nullptr;
  const Readout* readout = nullptr;

  /// Whether the estimate must leave no trace in the guess, the buffers or the global generators.
  bool rehearsal = false;

  /// The estimator's next step. The objective must outlive it.
  static Task of(const Estimator& estimator);
  static Task of(const Estimator& estimator, const Objective& objective);

  [[nodiscard]] Layout weights() const { return Layout::of(parameters, options.problem_dims); }
  [[nodiscard]] Chunking chunking() const {
    return {.size = options.chunk_size, .memory_budget = options.memory_budget};
  }
};

}  // namespace detail
}  // namespace fwdgrad
