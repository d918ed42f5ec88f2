#include "fwdgrad/guesses/synthetic.h"

#include "fwdgrad/guesses/backprop.h"

namespace fwdgrad {

at::Tensor true_gradient_oracle(const GuessContext& context) {
  return detail::backpropagate(context, "fwdgrad::true_gradient_oracle").gradient;
}

SyntheticGuess::SyntheticGuess(const SyntheticGuessOptions& options)
    : StoredGuess("fwdgrad::SyntheticGuess", /*tensors=*/1, options.beta, /*max_beta=*/1),
      source_(options.source) {
  TORCH_CHECK_VALUE(source_, name(),
                    ": it needs a source, such as fwdgrad::true_gradient_oracle or a function of "
                    "your own.");
  if (options.start.defined()) {
    set_state(0, options.start.detach().clone());
  }
}

at::Tensor SyntheticGuess::predict(const GuessContext& context) {
  const auto& x = context.position;
  const auto fresh = source_(context);
  TORCH_CHECK_VALUE(fresh.defined() && fresh.sizes() == x.sizes(), name(),
                    ": the source must return a tensor of shape ", x.sizes(), ", but returned ",
                    fresh.defined() ? c10::str(fresh.sizes()) : "none", ".");
  return state(0, x).lerp(fresh.to(x), beta());
}

void SyntheticGuess::update(const GuessFeedback& feedback) {
  set_state(0, state(0, feedback.guess).where(feedback.failed, feedback.guess));
}

}  // namespace fwdgrad
