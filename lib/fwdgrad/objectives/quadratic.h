// Quadratic losses, on which the convergence of FG and ES is known exactly.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <optional>

namespace fwdgrad {

/// The loss y = x^T H x / 2 + b^T x of its one parameter, `x`.
///
/// `x` is `[..., D]`. Leading dimensions hold separate points, each with its own loss.
class QuadraticImpl : public torch::nn::Cloneable<QuadraticImpl> {
 public:
  /// Returns y: `[...]`.
  [[nodiscard]] at::Tensor forward() const;

  /// Returns the exact gradient H x + b, from its formula: `[..., D]`.
  [[nodiscard]] at::Tensor gradient() const;

  /// Returns `x` to its start.
  void reset() override;

  at::Tensor x;

 private:
  friend class Quadratic;

  QuadraticImpl(const at::Tensor& start, const at::Tensor& hessian, const at::Tensor& linear);

  [[nodiscard]] at::Tensor hessian_times_x() const;

  at::Tensor start_;
  /// H, or only its diagonal.
  at::Tensor hessian_;
  at::Tensor linear_;
};

/// Each factory copies its arguments. The module takes its dtype and device from `start`.
class Quadratic : public torch::nn::ModuleHolder<QuadraticImpl> {
 public:
  using ModuleHolder::ModuleHolder;

  /// Half the sum of squares of the first `intrinsic_dimension` coordinates; by default, of all.
  static Quadratic spherical(const at::Tensor& start,
                             std::optional<int64_t> intrinsic_dimension = std::nullopt);

  /// H has the diagonal `eigenvalues`, `[D]`.
  static Quadratic diagonal(const at::Tensor& start, const at::Tensor& eigenvalues);

  /// H is the symmetric part of `hessian`, `[D, D]`, and b is `linear`, `[D]`, or zero.
  static Quadratic dense(const at::Tensor& start, const at::Tensor& hessian,
                         const at::Tensor& linear = {});
};

}  // namespace fwdgrad
