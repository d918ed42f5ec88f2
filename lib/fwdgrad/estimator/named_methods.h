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

enum class RuleKind : uint8_t { kMeanOfSlopes, kProjection, kGaussNewton };

struct NamedMethod {
  /// Goes into the apps' seeds, and so never changes.
  uint64_t id;
  /// For programs, flags and files.
  std::string_view name;
  /// For legends and tables. It says if the method is an oracle.
  std::string_view label;
  std::string_view description;

  /// The settings replace the probe's sigma and the rule's damping.
  Probe probe = Dual{};
  Perturb perturb = Perturb::kWeights;
  RuleKind rule = RuleKind::kMeanOfSlopes;
  /// If it is not set, the settings choose.
  std::optional<Distribution> distribution{};
  bool low_rank = false;
  bool guided = false;
  GuessKind guess = GuessKind::kNone;
  GuessUse guess_use = ControlVariate{};

  /// Whether it does without any backward pass.
  [[nodiscard]] constexpr bool forward_only() const { return guess != GuessKind::kOracle; }
};

inline constexpr auto kNamedMethods = std::to_array<NamedMethod>({
    {.id = 1, .name = "fg", .label = "FG", .description = "Forward gradients"},
    {.id = 2,
     .name = "es",
     .label = "ES",
     .description = "Antithetic evolution strategies",
     .probe = Antithetic{}},
    {.id = 3,
     .name = "fg+bootstrap",
     .label = "FG+bootstrap",
     .description = "FG with the average of past estimates as a control variate",
     .guess = GuessKind::kBootstrapped},
    {.id = 4,
     .name = "fg+diag",
     .label = "FG+diag",
     .description = "FG with a learned multiple of each weight as a control variate",
     .guess = GuessKind::kDiagonal},
    {.id = 5,
     .name = "fg+bias",
     .label = "FG+bias",
     .description = "FG with a learned constant as a control variate",
     .guess = GuessKind::kBias},
    {.id = 6,
     .name = "fg+diag+bias",
     .label = "FG+diag+bias",
     .description = "FG with the sum of those two as a control variate",
     .guess = GuessKind::kDiagonalAndBias},
    {.id = 7,
     .name = "fg+dense",
     .label = "FG+dense",
     .description = "FG with a learned linear map of the weights as a control variate",
     .guess = GuessKind::kDense},
    {.id = 8,
     .name = "fg+sg",
     .label = "FG+SG (oracle)",
     .description = "FG with the average of true gradients as a control variate",
     .guess = GuessKind::kOracle},
    {.id = 9,
     .name = "sg",
     .label = "SG (oracle)",
     .description = "The average of true gradients, alone",
     .guess = GuessKind::kOracle,
     .guess_use = GuessAlone{}},
    {.id = 10,
     .name = "bfg",
     .label = "BFG (oracle)",
     .description = "Biased FG: one slope, along the average of true gradients",
     .guess = GuessKind::kOracle,
     .guess_use = AlongGuess{}},
    {.id = 11,
     .name = "fg-activation",
     .label = "FG-activation",
     .description = "FG on each example's activations",
     .perturb = Perturb::kActivations},
    {.id = 12,
     .name = "es-activation",
     .label = "ES-activation",
     .description = "ES on each example's activations",
     .probe = Antithetic{},
     .perturb = Perturb::kActivations},
    {.id = 13,
     .name = "fg-range",
     .label = "FG-range",
     .description = "fg-activation within the range of the next layer's weights; mlp only",
     .perturb = Perturb::kRange},
    {.id = 14,
     .name = "fg-transpose",
     .label = "FG-transpose",
     .description = "fg-activation along the next layer's weights, transposed; mlp only",
     .perturb = Perturb::kTranspose},
    {.id = 15,
     .name = "fg-projected",
     .label = "FG-projected",
     .description = "fg-activation, projected on the span of the directions",
     .perturb = Perturb::kActivations,
     .rule = RuleKind::kProjection},
    {.id = 16,
     .name = "fg-lowrank",
     .label = "FG-lowrank",
     .description = "FG with low-rank noise",
     .low_rank = true},
    {.id = 17,
     .name = "es-lowrank",
     .label = "ES-lowrank",
     .description = "ES with low-rank noise",
     .probe = Antithetic{},
     .low_rank = true},
    {.id = 18,
     .name = "es-guided",
     .label = "ES-guided",
     .description = "ES with half its noise in the span of its latest estimates",
     .probe = Antithetic{},
     .guided = true},
    {.id = 19,
     .name = "fg+learned",
     .label = "FG+learned",
     .description = "fg-activation with a gradient learned from slopes as a control variate",
     .perturb = Perturb::kActivations,
     .guess = GuessKind::kLearnedSynthetic},
    {.id = 20,
     .name = "bfg-learned",
     .label = "BFG-learned",
     .description = "Biased FG: one slope, along that learned gradient",
     .perturb = Perturb::kActivations,
     .guess = GuessKind::kLearnedSynthetic,
     .guess_use = AlongGuess{}},
    {.id = 21,
     .name = "sofo",
     .label = "SOFO",
     .description = "A Gauss-Newton step within the span of the directions",
     .rule = RuleKind::kGaussNewton,
     .distribution = Distribution::kSphere},
    {.id = 22,
     .name = "fg-range+learned",
     .label = "FG-range+learned",
     .description = "fg-range with the control variate of fg+learned; mlp only",
     .perturb = Perturb::kRange,
     .guess = GuessKind::kLearnedSynthetic},
});

}  // namespace fwdgrad
