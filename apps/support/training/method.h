// The named methods of the apps.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "fwdgrad/core/perturb.h"

namespace fwdgrad::apps {

// A method's number goes into its runs' seeds, so new ones go last.
enum class Method : uint8_t {
  kBackprop,
  kForwardGradient,
  kEvolutionStrategy,
  kBootstrappedControl,
  kDiagonalControl,
  kBiasControl,
  kDiagonalAndBiasControl,
  kDenseControl,
  kSyntheticControl,
  kSynthetic,
  kBiased,
  kActivationGradient,
  kActivationStrategy,
  kRange,
  kTranspose,
  kProjected,
  kLowRankGradient,
  kLowRankStrategy,
  kGuidedStrategy,
  kLearnedControl,
  kLearnedBiased,
  kGaussNewton,
  kLearnedRange,
};

enum class OptimizerKind : uint8_t { kSgd, kMomentum, kAdam };

/// The words for an enum's values in flags and files, in the enum's order.
std::span<const std::string_view> names(Method tag);
std::span<const std::string_view> names(OptimizerKind tag);

/// How a method measures slopes, if it does.
enum class Slopes : uint8_t { kNone, kDual, kAntithetic };

struct MethodTraits {
  /// For flags and files.
  std::string_view name;
  /// For legends and tables. It names any oracle.
  std::string_view label;
  std::string_view summary;
  Slopes slopes = Slopes::kDual;
  Perturb perturb = Perturb::kWeights;
  bool has_population = true;
  bool has_guess = false;
  /// Whether it runs a backward pass, as the method itself or as an oracle.
  bool true_gradient = false;
  /// Passes that a step takes beyond those for its population.
  int64_t extra_passes = 0;
};

const MethodTraits& traits(Method method);

/// What a step costs in forward passes over its batch. A tangent counts as one, and a backward pass
/// as two.
int64_t passes_per_step(const MethodTraits& method, int64_t population);

}  // namespace fwdgrad::apps
