// One pass over the population: measure each member's slope d_s, and add d_s e_s to a running sum
// while its direction e_s is at hand.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/probe.h"

namespace fwdgrad::detail {

/// What every backend returns. Losses and slopes end in the dimensions of any independent problems.
struct Measurement {
  /// f(x), or the mean of the perturbed losses if the probe never evaluates f(x).
  at::Tensor loss;
  /// `[S]`.
  at::Tensor slopes;
  /// The sum of d_s e_s over the members whose slope is finite, a tensor for each parameter.
  std::vector<at::Tensor> sums;
  /// The perturbed losses, `[steps, S]`, if an `Evaluator` gave any.
  at::Tensor losses{};
};

/// Gives the slopes along one chunk of directions after another, in order.
class SlopeReader {
 public:
  virtual ~SlopeReader() = default;

  virtual at::Tensor read(at::TensorList members) = 0;
};

/// Evaluates a loss along a chunk of directions, given as by `Directions::members`.
class Evaluator {
 public:
  struct Tangents {
    at::Tensor loss;
    at::Tensor slopes;
  };

  virtual ~Evaluator() = default;

  /// f(x).
  virtual at::Tensor centre() = 0;
  /// f(x), and its exact slope along each member.
  virtual Tangents tangents(at::TensorList members) = 0;
  /// f(x + step e) for each of `steps` and each member e: `[steps, members]`.
  virtual at::Tensor losses(at::TensorList members, const std::vector<double>& steps) = 0;
};

/// Gives only the slopes and the sums.
Measurement sweep(SlopeReader& reader, const Directions& directions, int64_t chunk_size);

Measurement sweep(Evaluator& evaluator, const Directions& directions, const Stencil& stencil,
                  int64_t chunk_size);

/// Returns `slopes` with the non-finite ones set to zero.
inline at::Tensor usable(const at::Tensor& slopes) { return slopes.nan_to_num(0, 0, 0); }

/// Returns how many of each problem's slopes are finite.
inline at::Tensor count_usable(const at::Tensor& slopes) {
  return slopes.eq(usable(slopes)).sum(0);
}

}  // namespace fwdgrad::detail
