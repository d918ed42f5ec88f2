// The apps' methods, which are backprop and the library's named methods.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "fwdgrad/estimator/named_methods.h"

namespace fwdgrad::apps {

/// Returns the number of one of the library's methods. A name that it lacks does not compile.
consteval uint8_t method_number(std::string_view name) {
  const auto place =
      std::ranges::find(kNamedMethods, name, &NamedMethod::name) - kNamedMethods.begin();
  return kNamedMethods.at(place).name == name ? place + 1 : 0;
}

/// Backprop is 0, and the library's methods follow in their order. Only those that the code singles
/// out have a constant.
enum class Method : uint8_t {
  kBackprop = 0,
  kForwardGradient = method_number("fg"),
  kEvolutionStrategy = method_number("es"),
  kBootstrappedControl = method_number("fg+bootstrap"),
  kDiagonalControl = method_number("fg+diag"),
  kBiasControl = method_number("fg+bias"),
  kDiagonalAndBiasControl = method_number("fg+diag+bias"),
  kDenseControl = method_number("fg+dense"),
  kSyntheticControl = method_number("fg+sg"),
  kSynthetic = method_number("sg"),
  kBiased = method_number("bfg"),
  kProjected = method_number("fg-projected"),
  kGuidedStrategy = method_number("es-guided"),
  kLearnedControl = method_number("fg+learned"),
  kGaussNewton = method_number("sofo"),
};

enum class OptimizerKind : uint8_t { kSgd, kMomentum, kAdam };

/// The words for an enum's values in flags and files, in the enum's order.
std::span<const std::string_view> names(Method tag);
std::span<const std::string_view> names(OptimizerKind tag);

/// How a method measures slopes, if it does.
enum class Slopes : uint8_t { kNone, kDual, kAntithetic };

/// What the apps need to know of a method, to label it and to count its cost.
struct MethodTraits {
  /// Goes into the seeds of the method's runs. Backprop's is 0.
  uint64_t id = 0;
  /// For flags and files.
  std::string_view name;
  /// For legends and tables. It names any oracle.
  std::string_view label;
  std::string_view summary;
  Slopes slopes = Slopes::kDual;
  Perturb perturb = Perturb::kWeights;
  bool has_population = true;
  /// Whether it draws its directions from the distribution that the settings name.
  bool takes_distribution = false;
  bool low_rank = false;
  /// Whether it solves a damped system with a row for each direction.
  bool damped = false;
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
