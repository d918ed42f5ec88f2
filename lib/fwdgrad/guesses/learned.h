// Learned control variates (Levi, Nabarro and van der Wilk, Eqs. 44-49). A small model m(x, phi)
// predicts the gradient. After each estimate it takes a gradient step of size beta on the error of
// its slopes, (e.(m - g))^2 / 2, which comes to phi' = phi + beta (dm/dphi)^T P (g - m).
#pragma once

#include <cstdint>

#include "fwdgrad/guesses/stored.h"

namespace fwdgrad {

enum class LearnedForm : uint8_t {
  /// m = d * x, element by element.
  kDiagonal,
  /// m = b.
  kBias,
  /// m = d * x + b.
  kDiagonalAndBias,
  /// m = W x. It stores D^2 values.
  kDense,
};

/// Set these by name.
struct LearnedGuessOptions {
  LearnedForm form = LearnedForm::kDiagonal;
  /// Positive; it has no default. With the variance constant c, a bias is stable only below
  /// 2 / (1 + c). Divide that by |x|^2 for a dense matrix. For a diagonal, divide it by the mean of
  /// x^2, and also stay well below 1 over the largest x^2.
  double beta = 0;
  /// The dense form refuses, before it allocates, a matrix of more bytes than this.
  int64_t max_bytes = int64_t{1} << 30;
};

/// Forward-only. All of its parameters start at zero.
class LearnedGuess : public StoredGuess {
 public:
  explicit LearnedGuess(const LearnedGuessOptions& options);

  [[nodiscard]] at::Tensor predict(const GuessContext& context) override;
  void update(const GuessFeedback& feedback) override;

 private:
  [[nodiscard]] at::Tensor matrix(const at::Tensor& position) const;

  LearnedGuessOptions options_;
};

}  // namespace fwdgrad
