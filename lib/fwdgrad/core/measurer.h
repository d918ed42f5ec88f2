// A measurer finds the loss's slope d_s along each direction e_s of a population, and sums the
// directions with coefficients. Each backend has its own. A direction and its perturbed losses are
// a member of the population.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fwdgrad/core/probe.h"
#include "fwdgrad/core/readings.h"
#include "fwdgrad/core/reduction.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

/// An eigenvalue this far below the largest may be only the rounding of float32 vectors.
inline constexpr double kNegligibleEigenvalue = 1e-10;

/// Consecutive members of a population: at least one.
struct Members {
  int64_t first = 0;
  int64_t count = 1;
};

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
  /// Keeps these once a rule has asked for them, because a guess applies the rule a second time.
  std::shared_ptr<std::array<at::Tensor, 2>> gram_and_inverse =
      std::make_shared<std::array<at::Tensor, 2>>();

  [[nodiscard]] Members everyone() const { return {.count = directions->population()}; }
  [[nodiscard]] Readings readings(const Measurement& measured) const { return {*this, measured}; }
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

  /// The number, in the population, of the first member of the chunk that it is being given.
  int64_t chunk_start = 0;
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

  /// Gives the members to `evaluator` in order, as many at a time as memory allows if a plain pass
  /// holds `activation_bytes` at its peak. If the device still runs out, the chunks are halved.
  Measurement measure_in_chunks(Evaluator& evaluator, Members members, bool with_sums,
                                int64_t activation_bytes = 0) const;

  /// For an ES probe: takes each member's loss at each step from `loss_at`, and f(x) from `centre`
  /// if the probe needs it. It gives no sums.
  Measurement measure_one_by_one(
      Members members, const std::function<at::Tensor()>& centre,
      const std::function<at::Tensor(int64_t member, double step)>& loss_at) const;

  /// Adds a chunk of members, each times its weight, to `sums`, which starts out empty.
  virtual void add(std::vector<at::Tensor>& sums, at::TensorList members,
                   const at::Tensor& weights) const;

  /// From now on, draws `directions` in place of the request's.
  void redirect(std::shared_ptr<const Directions> directions) {
    request_.directions = std::move(directions);
  }
  /// From now on, takes chunks as `chunking` says.
  void rechunk(const Chunking& chunking) { request_.chunking = chunking; }

 private:
  Request request_;
};

/// Returns the number of each problem's slopes that are finite, or 1 if there is none.
at::Tensor divisor_of(const at::Tensor& slopes);

/// Given the `sums` of d_s e_s, returns their mean over the members that did not fail.
std::vector<at::Tensor> mean_of(at::TensorList sums, const at::Tensor& slopes);

/// The slopes that `losses`, `[steps, S]`, show. `centre` is f(x), if the stencil uses it.
at::Tensor differences(const at::Tensor& losses, const at::Tensor& centre, const Stencil& stencil);

/// Returns `slopes` with the non-finite ones set to zero.
inline at::Tensor usable(const at::Tensor& slopes) { return slopes.nan_to_num(0, 0, 0); }

/// Returns how many of each problem's slopes are finite.
inline at::Tensor count_usable(const at::Tensor& slopes) {
  return slopes.eq(usable(slopes)).sum(0);
}

}  // namespace fwdgrad::detail
