// A measurer finds the loss's slope d_s along each direction e_s of a population, and sums the
// directions with coefficients. Each backend has its own.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fwdgrad/core/perturbation.h"
#include "fwdgrad/core/probe.h"
#include "fwdgrad/core/readings.h"
#include "fwdgrad/core/reduction.h"
#include "fwdgrad/runtime/key.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {

/// An eigenvalue this far below the largest may be only the rounding of float32 vectors.
inline constexpr double kNegligibleEigenvalue = 1e-10;

/// Losses and slopes end in the dimensions of any independent problems.
struct Measurement {
  /// f(x), or the mean of the perturbed losses if the probe never evaluates f(x).
  at::Tensor loss{};
  /// `[S]`.
  at::Tensor slopes{};
  /// The sum of d_s e_s over the members whose slope is finite, a tensor for each perturbed one.
  std::vector<at::Tensor> sums{};
  /// The perturbed losses, `[steps, S]`, if the probe takes any.
  at::Tensor losses{};
  /// The Gauss-Newton matrix, `[S, S]`, if the rule needs it.
  at::Tensor curvature{};
  /// Why members were evaluated one at a time. Empty if they were not.
  std::string loop_reason{};
  /// Null for a dense draw. Otherwise `sums` are in its small coordinates.
  std::shared_ptr<const Reduction> reduction{};
  /// For each perturbed weight, as in `Estimate`.
  std::vector<std::string> dense_reasons{};
};

/// What a measurer is to measure.
struct Request {
  std::shared_ptr<const Directions> directions;
  Stencil stencil{};
  Chunking chunking{};
  /// Measures the network's outputs, `[examples, C]`, in place of the loss.
  bool outputs = false;
  /// Decides how perturbed 16-bit weights round.
  Key rounding{};
  /// Why the measurer must not take the reduced draw. If it is empty the measurer may, and the
  /// directions are then standard Gaussian ones for a single problem.
  std::string dense_reason = "the reduced draw does not apply";
  /// Whether members must run one at a time, each tensor's noise being made only as it is read.
  bool lean = false;
  /// Keeps the Gram matrix and its inverse once a rule has asked for them, because a guess applies
  /// the rule a second time.
  std::shared_ptr<std::array<at::Tensor, 2>> gram_and_inverse =
      std::make_shared<std::array<at::Tensor, 2>>();

  [[nodiscard]] Members everyone() const { return {.count = directions->population()}; }
  /// Decides how the tensor in `place` rounds, if it has 16 bits, for members from `first` on.
  [[nodiscard]] Dither dither(size_t place, int64_t first) const {
    return {.key = rounding.fold(place), .first_member = first};
  }

  /// Returns `weights`, the tensor in `place`, moved by `step` along each member of `chunk`.
  [[nodiscard]] at::Tensor moved(const at::Tensor& weights, const Chunk& chunk, size_t place,
                                 double step) const {
    return add_without_bias(weights, chunk.parts[place]->formed(), step,
                            dither(place, chunk.members.first));
  }

  [[nodiscard]] Readings readings(const Measurement& measured) const { return {*this, measured}; }
};

/// Evaluates a loss along a chunk of directions.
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
  virtual Tangents tangents(const Chunk& chunk) = 0;
  /// f(x + step e) for each of `steps` and each member e: `[steps, members]`.
  virtual at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) = 0;
};

class Measurer {
 public:
  virtual ~Measurer() = default;

  /// With `with_sums`, it also adds up d_s e_s while each direction is at hand.
  virtual Measurement measure(Members members, bool with_sums) = 0;

  /// Draws the members again, and sums them with one of `coefficients` each. A coefficient that is
  /// not finite counts as zero.
  [[nodiscard]] virtual std::vector<at::Tensor> combine(Members members,
                                                        const at::Tensor& coefficients) const;

  [[nodiscard]] const Request& request() const { return request_; }

 protected:
  explicit Measurer(Request request) : request_(std::move(request)) {}

  /// Gives the members to `evaluator` in order, `size` at a time. If the device runs out of memory,
  /// the chunks are halved.
  Measurement measure_in_chunks(Evaluator& evaluator, Members members, bool with_sums,
                                int64_t size) const;

  /// How many members' formed noise fits, if a plain pass holds `activation_bytes` at its peak.
  [[nodiscard]] int64_t chunk_size(int64_t activation_bytes = 0) const {
    return request_.chunking.members(request_.directions->layout(), activation_bytes);
  }

  /// Returns what the evaluator is given. Parts beyond those of the directions have no sums.
  [[nodiscard]] virtual Chunk draw(Members members) const {
    return request_.directions->chunk(members, request_.lean);
  }

  /// From now on, draws `directions` in place of the request's.
  void redirect(std::shared_ptr<const Directions> directions) {
    request_.directions = std::move(directions);
  }

 private:
  /// Adds a chunk of members, each times its coefficient, to `sums`, which starts out empty.
  void add(std::vector<at::Tensor>& sums, const Chunk& chunk, const at::Tensor& coefficients) const;

  Request request_;
};

/// Returns the number of each problem's slopes that are finite, or 1 if there is none.
at::Tensor divisor_of(const at::Tensor& slopes);

/// The slopes that `losses`, `[steps, S]`, show. `centre` is f(x), if the stencil uses it.
at::Tensor differences(const at::Tensor& losses, const at::Tensor& centre, const Stencil& stencil);

/// Returns `slopes` with the non-finite ones set to zero.
inline at::Tensor usable(const at::Tensor& slopes) { return slopes.nan_to_num(0, 0, 0); }

/// Returns how many of each problem's slopes are finite.
inline at::Tensor count_usable(const at::Tensor& slopes) {
  return slopes.eq(usable(slopes)).sum(0);
}

}  // namespace fwdgrad::detail
