// A gradient estimate, with what was measured on the way.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/estimator/options.h"

namespace fwdgrad {
namespace detail {

/// Which tensors ES perturbed, and in what precision.
struct Resolution {
  std::vector<at::Tensor> parameters{};
  /// The dtype to which autocast rounded float32 weights, if it was on.
  std::optional<at::ScalarType> autocast{};
};

}  // namespace detail

/// Its tensors are on the parameters' device, and have no autograd history. `...` stands for the
/// dimensions of any independent problems.
struct Estimate {
  /// A tensor for each trainable parameter, in order, with that parameter's shape and dtype.
  std::vector<at::Tensor> gradients;
  /// `[...]`. `Antithetic` and `Plain` never evaluate it, and give the mean of the perturbed
  /// losses.
  at::Tensor loss;
  /// The slope along each direction that was drawn: `[..., S]`, or `[..., 0]` if none was. With
  /// `per_example`, `...` here and in the next three is the examples, or under a credit for tokens
  /// all examples' tokens in a row, each with the slope that it is credited with. The simulated
  /// backend draws no direction, and gives one value: the root mean square of the slopes.
  at::Tensor slopes;
  /// The guess that was used, if any: `[..., D]`.
  at::Tensor guess;
  /// The slope along the guess scaled to the length sqrt(D), if that was measured: `[...]`.
  at::Tensor guess_slope;
  /// For `BestStepAlongGuess`, m.H m / m.m: `[...]`. It is zero if sigma is too small to tell it
  /// from the loss's rounding. Where it is not positive, there is no step.
  at::Tensor curvature;

  /// The backend that ran; never `kAuto`.
  Backend backend = Backend::kTorch;
  /// Whether any parameter took the reduced draw.
  bool reduced_draw = false;
  /// Why the torch backend evaluated members one at a time. Empty if it did not.
  std::string loop_reason;
  /// Whether activations were perturbed with a slope for each example or token. They share one
  /// slope if the closure returns one loss, or if they interact, as through BatchNorm in training.
  /// That is as unbiased, but multiplies the variance by about their number.
  bool per_example = false;
  /// With perturbed activations, the places in `gradients` of the parameters that the loss reads
  /// other than as a layer's weight or bias, or whose layer's shapes favour that. They took noise
  /// on their values, with its variance.
  std::vector<size_t> with_weight_noise;
  /// Why examples with perturbed activations share one slope. Empty if they do not.
  std::string shared_slope_reason{};
  /// For each of `gradients`, why that parameter's noise was drawn at its full size. The string is
  /// empty if it took the reduced draw, or low-rank noise that was never formed. There are none if
  /// activations were perturbed, the losses were told, or no direction was drawn.
  std::vector<std::string> dense_reasons{};
  /// The places of the parameters that the loss does not read, or that a `HeadBackpropGuess` alone
  /// does not cover. Their `gradients` are zero. As in backprop, they get no `.grad`, and so no
  /// weight decay.
  std::vector<size_t> unreached{};
  /// What the rule made of the slopes, in their shape. It may be undefined for `MeanOfSlopes`.
  at::Tensor coefficients{};
  /// The sigma of this step, whether it was given or measured, or 0 for `Dual`.
  double sigma = 0;
  /// Internal: `unresolved` reads it.
  detail::Resolution resolution{};

  [[nodiscard]] bool looped() const { return !loop_reason.empty(); }

  /// Returns the gradients as one vector: `[..., D]`.
  [[nodiscard]] at::Tensor dense() const {
    const auto joined = detail::flatten_and_join(gradients, loss.dim());
    return gradients.size() == 1 ? joined.clone() : joined;
  }

  /// Returns how many slopes are not finite. The gradients are the mean over the other members, or
  /// zero if there are none. Waits for the device.
  [[nodiscard]] int64_t failures() const {
    const auto count = [](const at::Tensor& values) {
      return values.defined() ? values.numel() - values.isfinite().sum().item<int64_t>() : 0;
    };
    return count(slopes) + count(guess_slope);
  }

  /// Returns how many slopes are exactly zero. With ES on a loss that is not flat, many zeros mean
  /// that sigma is too small for the dtype, so that both losses round alike. Waits for the device.
  [[nodiscard]] int64_t zero_slopes() const { return slopes.eq(0).sum().item<int64_t>(); }

  /// Returns the places, among the trainable parameters, of those that now hold a weight whose
  /// neighbours in its dtype lie more than 2 sigma away. ES on the weights then has more variance
  /// for a 16-bit parameter, and is biased for any other and under autocast. Waits for the device.
  [[nodiscard]] std::vector<size_t> unresolved() const;
};

namespace detail {

/// Whether every loss failed. If the first slope is finite, a GPU is waited for only once.
bool measured_nothing(const Estimate& estimate);

}  // namespace detail

}  // namespace fwdgrad
