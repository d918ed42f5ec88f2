#include "fwdgrad/guesses/learned.h"

#include <array>
#include <limits>

namespace fwdgrad {
namespace {

constexpr size_t kWeightState = 0;
constexpr size_t kBiasState = 1;

std::string learned_name(LearnedForm form) {
  constexpr std::array kForms = {"diagonal", "bias", "diagonal and bias", "dense"};
  return c10::str("fwdgrad::LearnedGuess (", kForms.at(static_cast<size_t>(form)), ")");
}

}  // namespace

LearnedGuess::LearnedGuess(const LearnedGuessOptions& options)
    : StoredGuess(learned_name(options.form), /*tensors=*/2, options.beta,
                  /*max_beta=*/std::numeric_limits<double>::infinity()),
      options_(options) {}

at::Tensor LearnedGuess::predict(const GuessContext& context) {
  const auto& x = context.position;
  switch (options_.form) {
    case LearnedForm::kDiagonal:
      return state(kWeightState, x).mul(x);
    case LearnedForm::kBias:
      return state(kBiasState, x);
    case LearnedForm::kDiagonalAndBias:
      return state(kBiasState, x).addcmul(state(kWeightState, x), x);
    default:
      return matrix(x).matmul(x.unsqueeze(-1)).squeeze(-1);
  }
}

void LearnedGuess::update(const GuessFeedback& feedback) {
  const auto& x = feedback.position;
  const auto& residual = feedback.residual;
  if (options_.form == LearnedForm::kDense) {
    set_state(kWeightState, matrix(x).addcmul_(residual.unsqueeze(-1), x.unsqueeze(-2), beta()));
    return;
  }
  if (options_.form != LearnedForm::kBias) {
    set_state(kWeightState, state(kWeightState, x).addcmul(residual, x, beta()));
  }
  if (options_.form != LearnedForm::kDiagonal) {
    set_state(kBiasState, state(kBiasState, x).add(residual, beta()));
  }
}

at::Tensor LearnedGuess::matrix(const at::Tensor& position) const {
  const int64_t dimension = position.size(-1);
  const double bytes = static_cast<double>(position.nbytes()) * static_cast<double>(dimension);
  TORCH_CHECK_VALUE(bytes <= static_cast<double>(options_.max_bytes), name(), ": a matrix for ",
                    dimension, " parameters takes ", bytes, " bytes, but max_bytes is ",
                    options_.max_bytes, ". Use LearnedForm::kDiagonal, or raise max_bytes.");
  auto shape = position.sizes().vec();
  shape.push_back(dimension);
  return state(kWeightState, shape, position);
}

}  // namespace fwdgrad
