// A synthetic gradient: a moving average of what some source says the gradient is, taken before it
// is used, m' = (1 - beta) m + beta source(x). With the true gradient as its source it is the
// idealised synthetic gradient of Levi, Nabarro and van der Wilk (Eqs. 50-53), which stands in for
// a learned predictor that lags the truth.
#pragma once

#include <functional>

#include "fwdgrad/guesses/stored.h"

namespace fwdgrad {

/// Returns a guess of the gradient, shaped like the context's position.
using GuessSource = std::function<at::Tensor(const GuessContext&)>;

/// An oracle: the TRUE GRADIENT, BY BACKPROPAGATION. A method that uses it is a simulation of a
/// predictor that does not exist yet, and is not forward-only.
at::Tensor true_gradient_oracle(const GuessContext& context);

/// Set these by name.
struct SyntheticGuessOptions {
  GuessSource source{};
  /// Above 0 and at most 1, where the guess is the source's as it comes.
  double beta = 1;
  /// m before the first step, `[..., D]`. By default, zero.
  at::Tensor start{};
};

/// Forward-only if its source is.
class SyntheticGuess : public StoredGuess {
 public:
  explicit SyntheticGuess(const SyntheticGuessOptions& options);

  [[nodiscard]] at::Tensor predict(const GuessContext& context) override;
  void update(const GuessFeedback& feedback) override;
  [[nodiscard]] bool learns_from_slopes() const override { return false; }

 private:
  GuessSource source_;
};

}  // namespace fwdgrad
