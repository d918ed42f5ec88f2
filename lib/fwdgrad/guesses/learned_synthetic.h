// A synthetic gradient (Jaderberg et al. 2017, arXiv:1608.05343) fitted from slopes alone. A linear
// model predicts each example's gradient in the layers' outputs from some features f of that
// example, m = gate * (f Psi), and after each estimate descends the error of its slopes, (e.m -
// d)^2 / 2.
#pragma once

#include <cstdint>

#include "fwdgrad/guesses/stored.h"

namespace fwdgrad {

enum class SyntheticFeatures : uint8_t {
  /// The prediction less the target, so the objective must show its outputs. With one hidden layer
  /// of ReLUs, the gradient is exactly of this form.
  kOutputError,
  /// The outputs of all layers, any targets, and a constant. Psi then has more than D^2 values.
  kActivations,
};

/// Set these by name.
struct LearnedSyntheticGuessOptions {
  SyntheticFeatures features = SyntheticFeatures::kOutputError;
  /// Above 0 and at most 1. Steps are scaled by the features and the noise, so all of that range is
  /// stable.
  double beta = 0.5;
  /// It refuses, before it allocates, a Psi of more bytes than this.
  int64_t max_bytes = int64_t{1} << 30;
};

/// Forward-only. It needs an estimator that perturbs activations with a slope for each example, and
/// starts at zero.
class LearnedSyntheticGuess : public StoredGuess {
 public:
  explicit LearnedSyntheticGuess(const LearnedSyntheticGuessOptions& options = {});

  [[nodiscard]] at::Tensor predict(const GuessContext& context) override;
  void update(const GuessFeedback& feedback) override;

 private:
  [[nodiscard]] at::Tensor features_of(const GuessContext& context) const;
  [[nodiscard]] at::Tensor matrix() const;

  LearnedSyntheticGuessOptions options_;
  /// Of the latest prediction.
  at::Tensor features_;
  at::Tensor gate_;
};

}  // namespace fwdgrad
