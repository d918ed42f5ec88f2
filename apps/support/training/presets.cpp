#include "apps/support/training/presets.h"

#include <algorithm>
#include <string>

#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/learned_synthetic.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/sgd.h"

namespace fwdgrad::apps {
namespace {

std::shared_ptr<Guess> guess_of(Method method, double beta, const at::Tensor& start) {
  const auto learned = [&](LearnedForm form) {
    // Whoever asks for a dense guess has checked its size, or has chosen it.
    return std::make_shared<LearnedGuess>(LearnedGuessOptions{
        .form = form, .beta = beta, .max_bytes = std::numeric_limits<int64_t>::max()});
  };
  switch (method) {
    case Method::kBootstrappedControl:
      return std::make_shared<BootstrappedGuess>(beta);
    case Method::kDiagonalControl:
      return learned(LearnedForm::kDiagonal);
    case Method::kBiasControl:
      return learned(LearnedForm::kBias);
    case Method::kDiagonalAndBiasControl:
      return learned(LearnedForm::kDiagonalAndBias);
    case Method::kDenseControl:
      return learned(LearnedForm::kDense);
    case Method::kSyntheticControl:
    case Method::kSynthetic:
    case Method::kBiased:
      return std::make_shared<SyntheticGuess>(
          SyntheticGuessOptions{.source = true_gradient_oracle, .beta = beta, .start = start});
    case Method::kLearnedControl:
    case Method::kLearnedBiased:
    case Method::kLearnedRange:
      return std::make_shared<LearnedSyntheticGuess>(LearnedSyntheticGuessOptions{.beta = beta});
    default:
      return nullptr;
  }
}

/// The estimates that guide ES.
constexpr int64_t kGuideHistory = 10;

}  // namespace

EstimatorOptions with_guess(EstimatorOptions options, Method method, double beta,
                            const at::Tensor& start) {
  options.guess = guess_of(method, beta, start);
  if (method == Method::kSynthetic) {
    options.guess_use = GuessAlone{};
  } else if (method == Method::kBiased || method == Method::kLearnedBiased) {
    options.guess_use = AlongGuess{};
  }
  return options;
}

EstimatorOptions estimator_options(const Protocol& protocol, const Run& run, ModelSize size,
                                   uint64_t seed) {
  const auto& method = traits(run.method);
  EstimatorOptions options{.population = std::max<int64_t>(run.population, 1),
                           .distribution = protocol.distribution,
                           .seed = seed,
                           .backend = protocol.backend,
                           .perturb = method.perturb};
  switch (run.method) {
    case Method::kProjected:
      options.rule = Projection{};
      break;
    case Method::kLowRankGradient:
    case Method::kLowRankStrategy:
      options.rank = protocol.rank;
      break;
    case Method::kGuidedStrategy:
      options.guide = Guide{.history = kGuideHistory, .from_estimates = true};
      // Outside the guide, this leaves the mean of plain ES, and so its range of rates.
      options.guide->scale = static_cast<double>(size.weights) / options.guide->mix;
      break;
    case Method::kGaussNewton:
      options.rule = GaussNewton{.damping = protocol.damping};
      options.distribution = Distribution::kSphere;
      break;
    default:
      break;
  }
  if (method.slopes == Slopes::kAntithetic) {
    options.probe = Antithetic{.sigma = protocol.sigma};
  }
  return with_guess(options, run.method, guess_beta_for(protocol, run, size));
}

Table method_table() {
  Table table{{"method", "unbiased", "true gradient", "what it is"}};
  for (size_t i = 0; i < names(Method{}).size(); ++i) {
    const Run run{.method = static_cast<Method>(i), .population = 1};
    const auto& method = traits(run.method);
    // No size or seed bears on bias, and backprop's options are those of plain FG.
    const bool unbiased = is_unbiased(estimator_options({}, run, {.weights = 1, .units = 1}, 0));
    const char* yes = method.slopes == Slopes::kAntithetic ? "yes, as sigma -> 0" : "yes";
    table.push_back({std::string(method.name), unbiased ? yes : "no",
                     method.true_gradient ? "yes" : "no", std::string(method.summary)});
  }
  return table;
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(OptimizerKind kind,
                                                        std::vector<at::Tensor> parameters,
                                                        double learning_rate, double beta) {
  if (kind == OptimizerKind::kMomentum) {
    return std::make_unique<optim::Momentum>(std::move(parameters),
                                             optim::MomentumOptions(learning_rate).beta(beta));
  }
  if (kind == OptimizerKind::kAdam) {
    return std::make_unique<optim::Adam>(std::move(parameters), learning_rate);
  }
  return std::make_unique<optim::SGD>(std::move(parameters), learning_rate);
}

}  // namespace fwdgrad::apps
