// The residual guess. A residual network adds each block's output to one running sum, its stream,
// so the gradient in any such output is close to the gradient at the stream's end. Only the head
// lies between that end and the loss: a last norm, an output layer and the loss function.
#pragma once

#include "fwdgrad/core/guess.h"

namespace fwdgrad {

/// NOT FORWARD-ONLY: it BACKPROPAGATES THROUGH THE HEAD, though through no block. For each linear
/// layer whose output is added to the stream, it guesses the gradient at the stream's end. For
/// those of the head it has the exact one, and for all other layers it guesses zero. It needs
/// `Perturb::kActivations`, and has no state.
///
/// With `GuessAlone` a step is a single pass with no noise, the closure may return its loss in any
/// shape, and only the layers of the first two kinds get a gradient. `optim::LeanES` takes it in
/// that way.
class HeadBackpropGuess final : public Guess {
 public:
  [[nodiscard]] at::Tensor predict(const GuessContext& context) override;
  [[nodiscard]] bool learns_from_slopes() const override { return false; }

  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace fwdgrad
