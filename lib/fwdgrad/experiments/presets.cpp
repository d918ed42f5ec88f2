#include "fwdgrad/experiments/presets.h"

#include <algorithm>

#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/momentum.h"
#include "fwdgrad/optim/sgd.h"

namespace fwdgrad::detail {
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
    default:
      return nullptr;
  }
}

}  // namespace

EstimatorOptions with_guess(EstimatorOptions options, Method method, double beta,
                            const at::Tensor& start) {
  options.guess = guess_of(method, beta, start);
  if (method == Method::kSynthetic) {
    options.guess_use = GuessAlone{};
  } else if (method == Method::kBiased) {
    options.guess_use = AlongGuess{};
  }
  return options;
}

EstimatorOptions estimator_options(const Protocol& protocol, const Run& run, ModelSize size,
                                   uint64_t seed) {
  const bool differences = traits(run.method).slopes == Slopes::kAntithetic;
  return with_guess(
      {.population = std::max<int64_t>(run.population, 1),
       .probe = differences ? Probe(Antithetic{.sigma = protocol.sigma}) : Probe(Dual{}),
       .distribution = protocol.distribution,
       .seed = seed,
       .backend = protocol.backend},
      run.method, guess_beta_for(protocol, run, size));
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

}  // namespace fwdgrad::detail
