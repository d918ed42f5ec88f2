// The loss whose gradient an Estimator estimates.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <functional>
#include <memory>
#include <utility>

namespace fwdgrad {
namespace detail {

using Closure = std::function<at::Tensor()>;
struct PerceptronBatch;

}  // namespace detail

/// A scalar loss of the current parameters.
///
/// Any closure converts to one. It may be called several times for one estimate, so it should take
/// its batch from outside. An objective from `Mlp::cross_entropy` also shows the layers and the
/// batch, which lets the fused backend answer it.
class Objective {
 public:
  template <typename Loss>
    requires(!std::same_as<Loss, Objective> && std::is_invocable_r_v<at::Tensor, Loss&>)
  Objective(Loss loss) : loss_(std::move(loss)) {}

  /// For the library's own use.
  Objective(detail::Closure loss, std::shared_ptr<const detail::PerceptronBatch> perceptron)
      : loss_(std::move(loss)), perceptron_(std::move(perceptron)) {}

  /// Evaluates the loss as ordinary LibTorch code, so `objective().backward()` is backprop.
  at::Tensor operator()() const { return loss_(); }

 private:
  friend class Estimator;

  detail::Closure loss_;
  std::shared_ptr<const detail::PerceptronBatch> perceptron_;
};

}  // namespace fwdgrad
