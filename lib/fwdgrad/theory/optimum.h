#pragma once

namespace fwdgrad::theory {

/// The learning rate that converges fastest, and the factor on the expected loss per step there.
struct Optimum {
  double learning_rate = 0;
  double rate = 1;
};

}  // namespace fwdgrad::theory
