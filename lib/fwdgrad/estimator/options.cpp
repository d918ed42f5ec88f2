#include "fwdgrad/estimator/options.h"

#include <c10/util/Exception.h>

#include <cmath>

namespace fwdgrad {
namespace {

/// A member's number is one word of a Philox counter.
constexpr int64_t kMaxPopulation = int64_t{1} << 32;

template <typename Alternative, typename Variant>
bool is(const Variant& variant) {
  return std::holds_alternative<Alternative>(variant);
}

template <typename... Parts>
void require(bool holds, const Parts&... message) {
  TORCH_CHECK_VALUE(holds, "fwdgrad::Estimator: ", message..., ".");
}

void check_numbers(const EstimatorOptions& options) {
  require(options.population >= 1 && options.population <= kMaxPopulation,
          "population must be from 1 to 2^32, but is ", options.population);
  require(options.chunk_size >= 0, "chunk_size must be positive, or 0 to choose one, but is ",
          options.chunk_size);
  require(options.memory_budget >= 0,
          "memory_budget must be positive, or 0 for the default, but is ", options.memory_budget);
  require(options.problem_dims >= 0, "problem_dims must not be negative, but is ",
          options.problem_dims);
  require(options.rank >= 0, "rank must be positive, or 0 for full rank, but is ", options.rank);
  detail::stencil_of(options.probe);
}

void check_guess(const EstimatorOptions& options) {
  const auto& use = options.guess_use;
  require(options.guess || is<ControlVariate>(use), "guess_use is set, but there is no guess");
  const auto* best_step = std::get_if<BestStepAlongGuess>(&use);
  TORCH_CHECK_VALUE(
      best_step == nullptr || (std::isfinite(best_step->sigma) && best_step->sigma > 0),
      "fwdgrad::BestStepAlongGuess: sigma must be finite and positive, but is ", best_step->sigma,
      ".");
  require(!is<Plain>(options.probe) || is<ControlVariate>(use) || is<GuessAlone>(use),
          "Plain gives slopes only on average over random directions. Along a guess, use Dual, "
          "Antithetic or OneSided");
  require(!options.guess || is<MeanOfSlopes>(options.rule) || is<Projection>(options.rule),
          "a guess is of the gradient, which CentredRanks and GaussNewton do not estimate");
}

void check_rule(const EstimatorOptions& options) {
  if (is<CentredRanks>(options.rule)) {
    require(!is<Dual>(options.probe),
            "CentredRanks ranks losses, and Dual measures none. Use Antithetic");
    require(is<Antithetic>(options.probe) || options.population > 1,
            "CentredRanks needs two losses or more, but the population is 1");
  } else if (!is<MeanOfSlopes>(options.rule)) {
    require(!is<Plain>(options.probe) && !options.split_batch,
            "Projection and GaussNewton need each slope of the whole loss, which neither Plain nor "
            "split_batch gives");
  }
  if (const auto* newton = std::get_if<GaussNewton>(&options.rule)) {
    require(std::isfinite(newton->damping) && newton->damping >= 0,
            "GaussNewton's damping must be finite and not negative, but is ", newton->damping);
    require(options.problem_dims == 0 && options.perturb == Perturb::kWeights,
            "GaussNewton perturbs the weights of one problem");
  }
}

void check_noise(const EstimatorOptions& options) {
  require(options.perturb == Perturb::kWeights ||
              (options.problem_dims == 0 && options.rank == 0 && !options.guide),
          "problem_dims, rank and guide apply to weights, but activations are perturbed");
  require(options.rank == 0 || options.distribution == Distribution::kGaussian ||
              options.distribution == Distribution::kRademacher,
          "the factors of low-rank noise must be Gaussian or Rademacher");
  require(!options.split_batch || (options.rank > 0 && !options.guide),
          "split_batch needs a rank, and no guide");
  require(!options.split_batch || !is<OneSided>(options.probe),
          "with split_batch, members have no centre in common. Use Antithetic");
}

void check_guide(const Guide& guide, const EstimatorOptions& options) {
  require(guide.history >= 1, "a guide's history must be at least 1, but is ", guide.history);
  require(guide.mix > 0 && guide.mix <= 1, "a guide's mix must be above 0 and at most 1, but is ",
          guide.mix);
  require(std::isfinite(guide.scale) && guide.scale > 0,
          "a guide's scale must be finite and positive, but is ", guide.scale);
  require(!options.guess, "a guide and a guess both say where the gradient points. Choose one");
  require(!is<Projection>(options.rule), "Projection needs isotropic directions, so no guide");
}

}  // namespace

bool is_unbiased(const EstimatorOptions& options) {
  detail::checked(options);
  // Low-rank directions favour no weight over another in their mean square, but their span may.
  const bool rule_is_unbiased =
      is<MeanOfSlopes>(options.rule) || (is<Projection>(options.rule) && options.rank == 0);
  return rule_is_unbiased && is<ControlVariate>(options.guess_use) &&
         options.perturb != Perturb::kTranspose && (!options.guide || options.guide->unbiased);
}

EstimatorOptions detail::checked(const EstimatorOptions& options) {
  check_numbers(options);
  check_guess(options);
  check_rule(options);
  check_noise(options);
  if (options.guide) {
    check_guide(*options.guide, options);
  }
  require(options.backend != Backend::kSimulated ||
              (is<Dual>(options.probe) && options.distribution == Distribution::kGaussian &&
               is<MeanOfSlopes>(options.rule) && options.perturb == Perturb::kWeights &&
               options.rank == 0 && !options.guess && !options.guide),
          "the simulated backend knows the law of plain Gaussian FG on weights, and no other");
  return options;
}

}  // namespace fwdgrad
