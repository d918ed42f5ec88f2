// The bootstrapped control variate (Levi, Nabarro and van der Wilk, Eqs. 42-43): the guess is a
// moving average of past plain estimates, m' = (1 - beta) m + beta P g.
#pragma once

#include "fwdgrad/guesses/stored.h"

namespace fwdgrad {

/// Forward-only. m carries about beta c / 2 times the gradient's square as noise, so beta must be
/// near 1 / c or below, where c is the variance constant.
class BootstrappedGuess : public StoredGuess {
 public:
  /// `beta` is above 0 and at most 1.
  explicit BootstrappedGuess(double beta)
      : StoredGuess("fwdgrad::BootstrappedGuess", /*tensors=*/1, beta, /*max_beta=*/1) {}

  [[nodiscard]] at::Tensor predict(const GuessContext& context) override {
    return state(0, context.position);
  }

  void update(const GuessFeedback& feedback) override {
    set_state(0,
              feedback.guess.where(feedback.failed, feedback.guess.lerp(feedback.plain, beta())));
  }
};

}  // namespace fwdgrad
