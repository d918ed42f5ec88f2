// The methods that have names. Each is a choice of the library's parts, and docs/methods.md
// describes them. `method_options` turns one into an estimator's options.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "fwdgrad/estimator/options.h"

namespace fwdgrad {

/// The four after `kBootstrapped` are the forms of `LearnedGuess`. `kOracle` is a `SyntheticGuess`
/// of the true gradient, which it takes BY BACKPROPAGATION.
enum class GuessKind : uint8_t {
  kNone,
  kBootstrapped,
  kDiagonal,
  kBias,
  kDiagonalAndBias,
  kDense,
  kOracle,
  kLearnedSynthetic,
};

struct NamedMethod {
  /// For programs, flags and files.
  std::string_view name;
  /// For legends and tables. It says if the method is an oracle.
  std::string_view label;
  std::string_view description;

  /// The settings replace the probe's sigma and the rule's damping.
  Probe probe = Dual{};
  Perturb perturb = Perturb::kWeights;
  Rule rule = MeanOfSlopes{};
  /// If it is not set, the settings choose.
  std::optional<Distribution> distribution{};
  bool low_rank = false;
  bool guided = false;
  GuessKind guess = GuessKind::kNone;
  GuessUse guess_use = ControlVariate{};

  /// Whether it does without any backward pass.
  [[nodiscard]] constexpr bool forward_only() const { return guess != GuessKind::kOracle; }
};

/// A method keeps its place, because the apps' seeds depend on that. New ones go last.
inline constexpr auto kNamedMethods = std::to_array<NamedMethod>({
    {.name = "fg", .label = "FG", .description = "Forward gradients"},
    {.name = "es",
     .label = "ES",
     .description = "Antithetic evolution strategies",
     .probe = Antithetic{}},
    {.name = "fg+bootstrap",
     .label = "FG+bootstrap",
     .description = "FG with the average of past estimates as a control variate",
     .guess = GuessKind::kBootstrapped},
    {.name = "fg+diag",
     .label = "FG+diag",
     .description = "FG with a learned multiple of each weight as a control variate",
     .guess = GuessKind::kDiagonal},
    {.name = "fg+bias",
     .label = "FG+bias",
     .description = "FG with a learned constant as a control variate",
     .guess = GuessKind::kBias},
    {.name = "fg+diag+bias",
     .label = "FG+diag+bias",
     .description = "FG with the sum of those two as a control variate",
     .guess = GuessKind::kDiagonalAndBias},
    {.name = "fg+dense",
     .label = "FG+dense",
     .description = "FG with a learned linear map of the weights as a control variate",
     .guess = GuessKind::kDense},
    {.name = "fg+sg",
     .label = "FG+SG (oracle)",
     .description = "FG with the average of true gradients as a control variate",
     .guess = GuessKind::kOracle},
    {.name = "sg",
     .label = "SG (oracle)",
     .description = "The average of true gradients, alone",
     .guess = GuessKind::kOracle,
     .guess_use = GuessAlone{}},
    {.name = "bfg",
     .label = "BFG (oracle)",
     .description = "Biased FG: one slope, along the average of true gradients",
     .guess = GuessKind::kOracle,
     .guess_use = AlongGuess{}},
    {.name = "fg-activation",
     .label = "FG-activation",
     .description = "FG on each example's activations",
     .perturb = Perturb::kActivations},
    {.name = "es-activation",
     .label = "ES-activation",
     .description = "ES on each example's activations",
     .probe = Antithetic{},
     .perturb = Perturb::kActivations},
    {.name = "fg-range",
     .label = "FG-range",
     .description = "fg-activation within the range of the next layer's weights; mlp only",
     .perturb = Perturb::kRange},
    {.name = "fg-transpose",
     .label = "FG-transpose",
     .description = "fg-activation along the next layer's weights, transposed; mlp only",
     .perturb = Perturb::kTranspose},
    {.name = "fg-projected",
     .label = "FG-projected",
     .description = "fg-activation, projected on the span of the directions",
     .perturb = Perturb::kActivations,
     .rule = Projection{}},
    {.name = "fg-lowrank",
     .label = "FG-lowrank",
     .description = "FG with low-rank noise",
     .low_rank = true},
    {.name = "es-lowrank",
     .label = "ES-lowrank",
     .description = "ES with low-rank noise",
     .probe = Antithetic{},
     .low_rank = true},
    {.name = "es-guided",
     .label = "ES-guided",
     .description = "ES with half its noise in the span of its latest estimates",
     .probe = Antithetic{},
     .guided = true},
    {.name = "fg+learned",
     .label = "FG+learned",
     .description = "fg-activation with a gradient learned from slopes as a control variate",
     .perturb = Perturb::kActivations,
     .guess = GuessKind::kLearnedSynthetic},
    {.name = "bfg-learned",
     .label = "BFG-learned",
     .description = "Biased FG: one slope, along that learned gradient",
     .perturb = Perturb::kActivations,
     .guess = GuessKind::kLearnedSynthetic,
     .guess_use = AlongGuess{}},
    {.name = "sofo",
     .label = "SOFO",
     .description = "A Gauss-Newton step within the span of the directions",
     .rule = GaussNewton{},
     .distribution = Distribution::kSphere},
    {.name = "fg-range+learned",
     .label = "FG-range+learned",
     .description = "fg-range with the control variate of fg+learned; mlp only",
     .perturb = Perturb::kRange,
     .guess = GuessKind::kLearnedSynthetic},
});

}  // namespace fwdgrad
