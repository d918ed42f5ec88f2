// A guess m of the gradient g. As a control variate it gives the estimate m + P (g - m), which is
// unbiased whatever m is, and has the variance c |g - m|^2 (Levi, Nabarro and van der Wilk, Eq.
// 44).
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "fwdgrad/runtime/archive.h"

namespace fwdgrad {

/// What a guess may look at. Vectors are `[..., D]`: the trainable parameters, each flattened, in
/// order, for each independent problem. They are float32, or float64 if any parameter is.
///
/// When activations are perturbed, each example is a problem, and x is its layers' outputs. Under a
/// credit for tokens, each token is one.
struct GuessContext {
  /// x, a copy of the parameters.
  at::Tensor position;
  /// Evaluates this step's loss at any position, and changes no buffer. It is valid until `predict`
  /// returns.
  std::function<at::Tensor(const at::Tensor&)> loss_at;

  /// Only when activations are perturbed: a factor known to be in the gradient, such as the 0 of
  /// an inactive ReLU, and otherwise 1.
  at::Tensor gate{};
  /// Only when the objective also shows its outputs, both `[examples, outputs]`: the targets, with
  /// labels one-hot, and the predictions less the targets.
  at::Tensor targets{};
  at::Tensor output_error{};
  /// Only for `HeadBackpropGuess`, which returns it.
  at::Tensor stream_gradient{};
};

/// What a step showed, in vectors like `GuessContext`'s.
struct GuessFeedback {
  /// x, before any optimiser moves it.
  at::Tensor position{};
  /// m, as `predict` returned it.
  at::Tensor guess{};
  /// P g, the plain estimate. It and the residual may be undefined unless `learns_from_slopes()`.
  at::Tensor plain{};
  /// P (g - m), from the same directions.
  at::Tensor residual{};
  /// Whether nothing could be measured, as with a NaN in the batch: `[..., 1]`. A guess should
  /// learn nothing there. The two vectors above are zero, but m may not be finite.
  at::Tensor failed{};
  /// S, the number of directions behind the two estimates.
  int64_t population = 0;
};

/// Derive from this to plug in a guess of your own. One guess serves one estimator.
class Guess {
 public:
  virtual ~Guess() = default;

  /// Returns m, with the shape, dtype and device of the position. It comes before the draw.
  /// No `update` follows if the estimate throws, so leave all learning to that.
  [[nodiscard]] virtual at::Tensor predict(const GuessContext& context) = 0;

  /// Follows each estimate.
  virtual void update(const GuessFeedback& /*feedback*/) {}

  /// If not, a use of the guess that needs no random directions draws none.
  [[nodiscard]] virtual bool learns_from_slopes() const { return true; }

  /// For `torch::save` and `torch::load`. They throw unless overridden, so that no state is lost.
  virtual void save(torch::serialize::OutputArchive& archive) const;
  virtual void load(torch::serialize::InputArchive& archive);
};

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const Guess& guess);
torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive, Guess& guess);

}  // namespace fwdgrad
