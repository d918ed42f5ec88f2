// The named methods of the apps.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "fwdgrad/report/table.h"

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

/// How a method measures slopes, if it does.
enum class Slopes : uint8_t { kNone, kDual, kAntithetic };

struct MethodTraits {
  /// For flags and files.
  std::string_view name;
  /// For legends and tables. It names any oracle.
  std::string_view label;
  std::string_view summary;
  Slopes slopes = Slopes::kDual;
  bool has_population = true;
  bool has_guess = false;
  /// Whether it runs a backward pass, as the method itself or as an oracle.
  bool true_gradient = false;
  /// Whether its mean is the gradient. For ES, that is in the limit of small sigma.
  bool unbiased = true;
};

const MethodTraits& traits(Method method);

/// What a step costs in forward passes over its batch. A tangent counts as one, and a backward pass
/// as two.
int64_t passes_per_step(const MethodTraits& method, int64_t population);

/// A row for each method.
Table method_table();

}  // namespace fwdgrad::detail
