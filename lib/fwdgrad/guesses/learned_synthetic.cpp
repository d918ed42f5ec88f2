#include "fwdgrad/guesses/learned_synthetic.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

namespace fwdgrad {

LearnedSyntheticGuess::LearnedSyntheticGuess(const LearnedSyntheticGuessOptions& options)
    : StoredGuess(options.features == SyntheticFeatures::kOutputError
                      ? "fwdgrad::LearnedSyntheticGuess (output error)"
                      : "fwdgrad::LearnedSyntheticGuess (activations)",
                  /*tensors=*/1, options.beta, /*max_beta=*/1),
      options_(options) {}

at::Tensor LearnedSyntheticGuess::predict(const GuessContext& context) {
  TORCH_CHECK_VALUE(
      context.gate.dim() == 2, name(),
      ": it needs Perturb::kActivations or kRange, and a loss for each example that "
      "no other example affects. A closure that returns their mean hides those, so pass "
      "Objective::cross_entropy or Objective::squared_error.");
  features_ = features_of(context).nan_to_num(0, 0, 0);
  gate_ = context.gate.nan_to_num(0, 0, 0);
  return features_.mm(matrix()).mul_(gate_);
}

void LearnedSyntheticGuess::update(const GuessFeedback& feedback) {
  // Normalised least mean squares. The first term bounds the curvature of the fit, and the second
  // the noise of the residuals, whose variance is about D / S times their square.
  const auto squares = features_.square().sum(1);
  const double noise =
      static_cast<double>(gate_.size(1)) / static_cast<double>(feedback.population);
  const auto step = (beta() / (squares.sum() + (noise * squares.max()))).nan_to_num_(0, 0, 0);
  set_state(0, matrix().addmm((features_ * step).t(), feedback.residual * gate_));
}

at::Tensor LearnedSyntheticGuess::features_of(const GuessContext& context) const {
  const auto& x = context.position;
  if (options_.features == SyntheticFeatures::kOutputError) {
    TORCH_CHECK_VALUE(context.output_error.defined(), name(),
                      ": a closure hides the outputs. Pass Objective::cross_entropy or "
                      "Objective::squared_error, or use SyntheticFeatures::kActivations.");
    return context.output_error;
  }
  std::vector parts{x * context.gate, x.new_ones({x.size(0), 1})};
  if (context.targets.defined()) {
    parts.push_back(context.targets);
  }
  return at::cat(parts, 1);
}

at::Tensor LearnedSyntheticGuess::matrix() const {
  const int64_t bytes = features_.size(1) * gate_.size(1) * gate_.element_size();
  TORCH_CHECK_VALUE(bytes <= options_.max_bytes, name(), ": a matrix for ", features_.size(1),
                    " features and ", gate_.size(1), " units takes ", bytes,
                    " bytes, but max_bytes is ", options_.max_bytes, ".");
  return state(0, {features_.size(1), gate_.size(1)}, gate_);
}

}  // namespace fwdgrad
