// One pass over the population: measure each member's slope d_s, and add d_s e_s to a running sum
// while its direction e_s is at hand.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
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
  /// The perturbed losses, `[steps, S]`, if the probe takes any.
  at::Tensor losses{};
};

/// Adds a chunk of members, each times its slope, to `sums`, which starts out empty.
using Adder = std::function<void(std::vector<at::Tensor>& sums, at::TensorList members,
                                 const at::Tensor& slopes)>;

/// The `Adder` for members that are the directions themselves.
void add_weighted(std::vector<at::Tensor>& sums, at::TensorList members, const at::Tensor& slopes);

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

/// Gives only the slopes and the sums. An empty `add` leaves out the sums.
Measurement sweep(SlopeReader& reader, const Directions& directions, int64_t chunk_size,
                  const Adder& add = add_weighted);

Measurement sweep(Evaluator& evaluator, const Directions& directions, const Stencil& stencil,
                  int64_t chunk_size, const Adder& add = add_weighted);

/// Returns the members summed with `coefficients`, `[S]`.
std::vector<at::Tensor> weighted_sums(const at::Tensor& coefficients, const Directions& directions,
                                      int64_t chunk_size, const Adder& add = add_weighted);

/// The mean of d_s e_s over the members that did not fail.
std::vector<at::Tensor> mean_of(const Measurement& measured);

/// The slopes that `losses`, `[steps, S]`, show. `centre` is f(x), if the stencil uses it.
at::Tensor differences(const at::Tensor& losses, const at::Tensor& centre, const Stencil& stencil);

/// Returns `slopes` with the non-finite ones set to zero.
inline at::Tensor usable(const at::Tensor& slopes) { return slopes.nan_to_num(0, 0, 0); }

/// Returns how many of each problem's slopes are finite.
inline at::Tensor count_usable(const at::Tensor& slopes) {
  return slopes.eq(usable(slopes)).sum(0);
}

}  // namespace fwdgrad::detail
