// The named methods of the apps.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace fwdgrad::detail {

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
};

enum class OptimizerKind : uint8_t { kSgd, kMomentum, kAdam };

/// The words for an enum's values in flags and files, in the enum's order.
std::span<const std::string_view> names(Method tag);
std::span<const std::string_view> names(OptimizerKind tag);

struct MethodTraits {
  /// For legends and tables. It names any oracle.
  std::string_view label;
  bool has_population = true;
  bool has_guess = true;
  /// Whether it runs a backward pass, as the method itself or as an oracle.
  bool true_gradient = false;
};

const MethodTraits& traits(Method method);

}  // namespace fwdgrad::detail
