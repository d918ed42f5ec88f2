// The loss whose gradient an Estimator estimates.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace fwdgrad {

class Objective;

/// Marks a token that has no loss, such as padding or a prompt. PyTorch uses the same value.
inline constexpr int64_t kIgnoredLabel = -100;

namespace detail {

using Closure = std::function<at::Tensor()>;
struct PerceptronBatch;
struct Readout;
struct Task;

/// Returns the batch's mean cross-entropy, with the layers laid open. Throws if they do not fit.
Objective perceptron_objective(PerceptronBatch perceptron);

}  // namespace detail

/// A scalar loss of the current parameters.
///
/// Any closure converts to one. It may be called several times for one estimate, so it should take
/// its batch from outside. If activations are perturbed, it should return the losses of which that
/// scalar is the mean: `[examples]` or `[examples, tokens]`. The two factories also show the
/// network's outputs, which some methods need. An objective from `Mlp::cross_entropy` shows the
/// layers and the batch as well, which lets the fused backend answer it.
class Objective {
 public:
  template <typename Loss>
    requires(!std::same_as<Loss, Objective> && std::is_invocable_r_v<at::Tensor, Loss&>)
  Objective(Loss loss) : loss_(std::move(loss)) {}

  /// The mean cross-entropy of `labels`, int64 `[examples]`, under what `logits` returns:
  /// `[examples, classes]`. For sequences they are `[examples, tokens]` and `[examples, tokens,
  /// classes]`, and the mean leaves out the tokens whose label is `kIgnoredLabel`.
  static Objective cross_entropy(std::function<at::Tensor()> logits, const at::Tensor& labels);

  /// Half the squared distance from what `outputs` returns to `targets`, both `[examples, ...]`, as
  /// a mean over the examples.
  static Objective squared_error(std::function<at::Tensor()> outputs, const at::Tensor& targets);

  /// Evaluates the loss as ordinary LibTorch code, so `objective().backward()` is backprop.
  at::Tensor operator()() const { return loss_(); }

 private:
  friend Objective detail::perceptron_objective(detail::PerceptronBatch perceptron);
  friend struct detail::Task;

  Objective(detail::Closure loss, std::shared_ptr<const detail::PerceptronBatch> perceptron,
            std::shared_ptr<const detail::Readout> readout)
      : loss_(std::move(loss)), perceptron_(std::move(perceptron)), readout_(std::move(readout)) {}

  static Objective mean_loss_of(detail::Readout parts);

  detail::Closure loss_;
  std::shared_ptr<const detail::PerceptronBatch> perceptron_;
  std::shared_ptr<const detail::Readout> readout_;
};

}  // namespace fwdgrad
