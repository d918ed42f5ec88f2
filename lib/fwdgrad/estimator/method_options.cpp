#include "fwdgrad/estimator/method_options.h"

#include <torch/nn/module.h>

#include <algorithm>

#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/learned_synthetic.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/theory/variance.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace {

/// How many past estimates guide a guided method.
constexpr int64_t kGuideHistory = 10;

std::shared_ptr<Guess> make_guess(GuessKind kind, double beta) {
  const auto learned = [&](LearnedForm form) {
    return std::make_shared<LearnedGuess>(LearnedGuessOptions{.form = form, .beta = beta});
  };
  switch (kind) {
    case GuessKind::kNone:
      break;
    case GuessKind::kBootstrapped:
      return std::make_shared<BootstrappedGuess>(beta);
    case GuessKind::kDiagonal:
      return learned(LearnedForm::kDiagonal);
    case GuessKind::kBias:
      return learned(LearnedForm::kBias);
    case GuessKind::kDiagonalAndBias:
      return learned(LearnedForm::kDiagonalAndBias);
    case GuessKind::kDense:
      return learned(LearnedForm::kDense);
    case GuessKind::kOracle:
      return std::make_shared<SyntheticGuess>(
          SyntheticGuessOptions{.source = true_gradient_oracle, .beta = beta});
    case GuessKind::kLearnedSynthetic:
      return std::make_shared<LearnedSyntheticGuess>(LearnedSyntheticGuessOptions{.beta = beta});
  }
  return nullptr;
}

}  // namespace

ModelSize::ModelSize(const std::vector<at::Tensor>& parameters) {
  const auto tensors = detail::distinct(parameters);
  const bool all = std::ranges::none_of(tensors, &at::Tensor::requires_grad);
  for (const auto& tensor : tensors) {
    if (all || tensor.requires_grad()) {
      weights += tensor.numel();
      units += tensor.dim() > 1 ? tensor.size(0) : 0;
    }
  }
}

ModelSize::ModelSize(const torch::nn::Module& module) : ModelSize(module.parameters()) {}

ModelSize::ModelSize(const torch::jit::Module& module) : ModelSize(detail::parameters_of(module)) {}

const NamedMethod& named_method(std::string_view name) {
  std::vector<std::string_view> names;
  for (const NamedMethod& method : kNamedMethods) {
    if (method.name == name) {
      return method;
    }
    names.push_back(method.name);
  }
  C10_THROW_ERROR(ValueError, c10::str("fwdgrad: no method is named \"", name, "\". The names are ",
                                       c10::Join(", ", names), "."));
}

EstimatorOptions method_options(std::string_view name, ModelSize size,
                                const MethodSettings& settings) {
  const NamedMethod& method = named_method(name);
  TORCH_CHECK_VALUE(!method.low_rank || settings.rank >= 1, "fwdgrad::method_options: ", name,
                    " needs a rank of at least 1, but it is ", settings.rank, ".");
  EstimatorOptions options{.population = settings.population,
                           .probe = method.probe,
                           .distribution = method.distribution.value_or(settings.distribution),
                           .seed = settings.seed,
                           .guess = make_guess(method.guess, guess_beta(name, size, settings)),
                           .guess_use = method.guess_use,
                           .perturb = method.perturb,
                           .rank = method.low_rank ? settings.rank : 0};
  if (settings.sigma && detail::lacks_sigma(method.probe)) {
    options.probe = detail::with_sigma(method.probe, *settings.sigma);
  }
  if (method.rule == RuleKind::kProjection) {
    options.rule = Projection{};
  } else if (method.rule == RuleKind::kGaussNewton) {
    options.rule = GaussNewton{.damping = settings.damping};
  }
  if (method.guided) {
    // With this scale the estimate's mean outside the guide is that of plain ES, so that the same
    // learning rates suit both.
    options.guide =
        Guide{.history = kGuideHistory, .scale = static_cast<double>(size.weights) / Guide{}.mix};
  }
  return options;
}

double guess_beta(std::string_view name, ModelSize size, const MethodSettings& settings) {
  const GuessKind kind = named_method(name).guess;
  if (kind == GuessKind::kNone) {
    return 0;
  }
  if (settings.guess_beta != 0) {
    return settings.guess_beta;
  }
  if (kind == GuessKind::kOracle) {
    return 0.1;  // As on the right of the paper's Figure 7.
  }
  if (kind == GuessKind::kLearnedSynthetic) {
    return LearnedSyntheticGuessOptions{}.beta;
  }
  // A guess that learns from slopes is stable below about 2 / (1 + c), divided by the size of what
  // its parameters multiply. The paper's own values are about a quarter of that limit.
  const double beta = 0.5 / (1 + theory::variance_constant({.distribution = settings.distribution,
                                                            .dimension = size.weights,
                                                            .population = settings.population}));
  // At the usual initialisation |x|^2 is about the number of units. The factor allows for the
  // growth that FG's own noise causes. Without a matrix there are no units, so each value counts as
  // one.
  const auto squared_length = 100 * static_cast<double>(size.units > 0 ? size.units : size.weights);
  if (kind == GuessKind::kDiagonal) {
    // Each weight also has a limit of its own, which 0.1 respects until the weight passes about 4.
    return std::min(0.1, beta * static_cast<double>(size.weights) / squared_length);
  }
  return kind == GuessKind::kDense ? beta / squared_length : beta;
}

}  // namespace fwdgrad
