// What was measured along one step's directions.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>

#include "fwdgrad/core/directions.h"

namespace fwdgrad {
namespace detail {
struct Measurement;
struct Request;
}  // namespace detail

/// The whole population's readings, also when ranks share it. A member that failed has values that
/// are not finite. `...` stands for the dimensions of any independent problems. When activations
/// are perturbed, each example is such a problem. Do not change the tensors in place.
class Readings {
 public:
  /// f(x), or the mean of the perturbed losses if the probe never evaluates f(x): `[...]`.
  [[nodiscard]] const at::Tensor& loss() const { return loss_; }

  /// d, the slope along each direction: `[..., S]`.
  [[nodiscard]] const at::Tensor& slopes() const { return slopes_; }

  /// The perturbed losses: `[..., K, S]`. The first row holds f(x + sigma e), and `Antithetic` adds
  /// a second with f(x - sigma e). Throws for `Dual`, which evaluates none.
  [[nodiscard]] const at::Tensor& losses() const;

  /// Returns the slopes that the probe would give if `values` were the perturbed losses and f(x)
  /// were zero: `[..., K, S]` to `[..., S]`.
  [[nodiscard]] at::Tensor slopes_of(const at::Tensor& values) const;

  [[nodiscard]] const Directions& directions() const { return *directions_; }

  /// E E^T in float64: `[..., S, S]`. A step's first call costs S^2 D multiplications.
  [[nodiscard]] const at::Tensor& gram() const;
  /// Its pseudo-inverse over the members that did not fail, with zeros for the others.
  [[nodiscard]] const at::Tensor& inverse_gram() const;

  /// The Gauss-Newton matrix in the span of the directions, in float64: `[S, S]`. Throws unless the
  /// rule's traits ask for it.
  [[nodiscard]] const at::Tensor& curvature() const;

 private:
  friend struct detail::Request;

  Readings(const detail::Request& request, const detail::Measurement& measured);

  std::shared_ptr<const Directions> directions_;
  at::Tensor loss_;
  at::Tensor slopes_;
  at::Tensor losses_;
  at::Tensor curvature_;
  std::shared_ptr<std::array<at::Tensor, 2>> gram_and_inverse_;
  double span_;
  int64_t memory_budget_;
};

}  // namespace fwdgrad
