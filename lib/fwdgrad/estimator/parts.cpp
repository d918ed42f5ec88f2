#include "fwdgrad/estimator/parts.h"

#include <c10/util/Exception.h>

#include <cmath>

#include "fwdgrad/guesses/head_backprop.h"
#include "fwdgrad/noise/guided.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad {
namespace detail {
namespace {

/// A step holds a few numbers for each member, which then take gigabytes.
constexpr int64_t kMaxPopulation = 100'000'000;
constexpr int64_t kMaxSimulatedPopulation = int64_t{1} << 32;
/// Beyond this, the rounding of the inputs' float32 products would decide the result.
constexpr double kMaxWhitening = 1e4;

template <typename Alternative, typename Variant>
bool is(const Variant& variant) {
  return std::holds_alternative<Alternative>(variant);
}

template <typename... Message>
void require(bool holds, const Message&... message) {
  TORCH_CHECK_VALUE(holds, "fwdgrad::Estimator: ", message..., ".");
}

void check_numbers(const EstimatorOptions& options) {
  const int64_t most =
      options.backend == Backend::kSimulated ? kMaxSimulatedPopulation : kMaxPopulation;
  require(options.population >= 1 && options.population <= most, "population must be from 1 to ",
          most, ", but is ", options.population);
  require(options.chunk_size >= 0, "chunk_size must be positive, or 0 to choose one, but is ",
          options.chunk_size);
  require(options.memory_budget >= 0,
          "memory_budget must be positive, or 0 for the default, but is ", options.memory_budget);
  require(options.problem_dims >= 0, "problem_dims must not be negative, but is ",
          options.problem_dims);
  stencil_of(options.probe);
}

HeadUse head_use(const EstimatorOptions& options) {
  if (dynamic_cast<const HeadBackpropGuess*>(options.guess.get()) == nullptr) {
    return HeadUse::kNone;
  }
  return is<GuessAlone>(options.guess_use) ? HeadUse::kSource : HeadUse::kGuess;
}

void check_layer_options(const EstimatorOptions& options) {
  const double discount = discount_of(options.credit);
  TORCH_CHECK_VALUE(discount >= 0 && discount <= 1,
                    "fwdgrad::CausalCredit: discount must be from 0 to 1, but is ", discount, ".");
  require(options.whitening >= 0 && options.whitening <= kMaxWhitening,
          "whitening must be from 0 to 10,000, but is ", options.whitening);
  require(options.perturb != Perturb::kWeights || is<ExampleCredit>(options.credit),
          "a credit shares out slopes among activations, so it needs Perturb::kActivations");
  require(options.perturb == Perturb::kActivations ||
              (options.whitening == 0 && head_use(options) == HeadUse::kNone),
          options.whitening != 0 ? "whitening" : "HeadBackpropGuess",
          " needs Perturb::kActivations");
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
}

std::shared_ptr<Noise> noise_of(const EstimatorOptions& options) {
  if (options.noise) {
    require(options.distribution == Distribution::kGaussian && options.rank == 0 && !options.guide,
            "the option noise replaces distribution, rank and guide, so leave those unset. A noise "
            "of your own can pass the first two to fwdgrad::draw_standard");
    return options.noise;
  }
  if (!options.guide) {
    return standard_noise(options.distribution, options.rank);
  }
  require(options.guide->from_estimates,
          "for surrogates of your own, set the option noise to a fwdgrad::GuidedNoise in place of "
          "guide, and call its add_surrogate");
  return std::make_shared<GuidedNoise>(*options.guide, options.distribution, options.rank);
}

void check_rule(const EstimatorOptions& options) {
  const RuleTraits traits = options.rule->traits();
  const std::string name = options.rule->name();
  const int64_t losses = std::ssize(stencil_of(options.probe).steps) * options.population;
  require(traits.min_losses == 0 || losses > 0, name,
          " needs perturbed losses, and Dual measures none. Use Antithetic");
  require(losses >= traits.min_losses, name, " needs ", traits.min_losses,
          " losses or more, but this population and probe give ", losses);
  require(!traits.needs_exact_slopes || (!is<Plain>(options.probe) && !options.split_batch), name,
          " needs each slope of the whole loss, which neither Plain nor split_batch gives");
  require(!options.guess || (traits.linear && !traits.needs_curvature), name,
          " takes no guess, because its traits do not say that it is linear in the slopes");
  require(!traits.needs_curvature || traits.min_losses == 0, name,
          " needs both curvature and perturbed losses, but a step measures only one of those");
  require(!traits.needs_curvature || (options.problem_dims == 0 && !options.split_batch &&
                                      options.perturb == Perturb::kWeights && !traits.averages),
          name, " needs curvature, so it can only weigh directions in the weights of one problem");
}

void check_noise(const Parts& parts, const EstimatorOptions& options) {
  const NoiseTraits traits = parts.noise->traits();
  const std::string name = parts.noise->name();
  const RuleTraits rule = options.rule->traits();
  const bool on_weights = options.perturb == Perturb::kWeights;
  require(on_weights || options.problem_dims == 0,
          "problem_dims applies to weights, but activations are perturbed");
  require(on_weights || !traits.weights_only, name,
          " applies to weights, but activations are perturbed");
  require(!options.split_batch || (traits.distribution && traits.rank > 0),
          "split_batch needs a rank, and standard noise with no guide");
  require(!options.split_batch || !is<OneSided>(options.probe),
          "with split_batch, members have no centre in common. Use Antithetic");
  require(!traits.follows_gradient || !options.guess, name,
          " and a guess both say where the gradient points. Choose one");
  require(!traits.follows_gradient || !rule.projects, options.rule->name(),
          " needs directions that favour no subspace, but those of ", name, " do");
  // The simulation calls neither the noise nor the rule, so it could not check a user's traits.
  require(options.backend != Backend::kSimulated ||
              (sigma_of(options.probe) == 0 && traits.distribution == Distribution::kGaussian &&
               traits.rank == 0 && on_weights && !options.guess && !options.noise &&
               options.rule.target<MeanOfSlopes>() != nullptr),
          "the simulated backend knows the law of plain Gaussian FG on weights, and no other");
}

}  // namespace

Parts Parts::of(const EstimatorOptions& options) {
  check_numbers(options);
  check_layer_options(options);
  check_guess(options);
  Parts parts{.noise = noise_of(options), .head = head_use(options)};
  check_rule(options);
  check_noise(parts, options);
  return parts;
}

}  // namespace detail

bool is_unbiased(const EstimatorOptions& options) {
  const auto parts = detail::Parts::of(options);
  const NoiseTraits noise = parts.noise->traits();
  const RuleTraits rule = options.rule->traits();
  return rule.unbiased && (rule.projects ? noise.symmetric : noise.unbiased) &&
         std::holds_alternative<ControlVariate>(options.guess_use) &&
         options.perturb != Perturb::kTranspose && detail::discount_of(options.credit) == 1 &&
         options.whitening == 0 && !options.normalise;
}

}  // namespace fwdgrad
