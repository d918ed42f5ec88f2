#include "apps/support/training/method.h"

#include <algorithm>
#include <array>

namespace fwdgrad::apps {
namespace {

/// In the order of `Method`.
constexpr auto kTraits = std::to_array<MethodTraits>({
    {.name = "bp",
     .label = "BP",
     .summary = "Backpropagation",
     .slopes = Slopes::kNone,
     .has_population = false,
     .true_gradient = true},
    {.name = "fg", .label = "FG", .summary = "Forward gradients"},
    {.name = "es",
     .label = "ES",
     .summary = "Antithetic evolution strategies",
     .slopes = Slopes::kAntithetic},
    {.name = "fg+bootstrap",
     .label = "FG+bootstrap",
     .summary = "FG with the average of past estimates as a control variate",
     .has_guess = true},
    {.name = "fg+diag",
     .label = "FG+diag",
     .summary = "FG with a learned multiple of each weight as a control variate",
     .has_guess = true},
    {.name = "fg+bias",
     .label = "FG+bias",
     .summary = "FG with a learned constant as a control variate",
     .has_guess = true},
    {.name = "fg+diag+bias",
     .label = "FG+diag+bias",
     .summary = "FG with the sum of those two as a control variate",
     .has_guess = true},
    {.name = "fg+dense",
     .label = "FG+dense",
     .summary = "FG with a learned linear map of the weights as a control variate",
     .has_guess = true},
    {.name = "fg+sg",
     .label = "FG+SG (oracle)",
     .summary = "FG with the average of true gradients as a control variate",
     .has_guess = true,
     .true_gradient = true},
    {.name = "sg",
     .label = "SG (oracle)",
     .summary = "The average of true gradients, alone",
     .slopes = Slopes::kNone,
     .has_population = false,
     .has_guess = true,
     .true_gradient = true},
    {.name = "bfg",
     .label = "BFG (oracle)",
     .summary = "Biased FG: one slope, along the average of true gradients",
     .has_population = false,
     .has_guess = true,
     .true_gradient = true},
    {.name = "fg-activation",
     .label = "FG-activation",
     .summary = "FG on each example's activations",
     .perturb = Perturb::kActivations},
    {.name = "es-activation",
     .label = "ES-activation",
     .summary = "ES on each example's activations",
     .slopes = Slopes::kAntithetic,
     .perturb = Perturb::kActivations,
     .extra_passes = 1},
    {.name = "fg-range",
     .label = "FG-range",
     .summary = "fg-activation within the range of the next layer's weights; mlp only",
     .perturb = Perturb::kRange},
    {.name = "fg-transpose",
     .label = "FG-transpose",
     .summary = "fg-activation along the next layer's weights, transposed; mlp only",
     .perturb = Perturb::kTranspose},
    {.name = "fg-projected",
     .label = "FG-projected",
     .summary = "fg-activation, projected on the span of the directions",
     .perturb = Perturb::kActivations},
    {.name = "fg-lowrank", .label = "FG-lowrank", .summary = "FG with low-rank noise"},
    {.name = "es-lowrank",
     .label = "ES-lowrank",
     .summary = "ES with low-rank noise",
     .slopes = Slopes::kAntithetic},
    {.name = "es-guided",
     .label = "ES-guided",
     .summary = "ES with half its noise in the span of its latest estimates",
     .slopes = Slopes::kAntithetic},
    {.name = "fg+learned",
     .label = "FG+learned",
     .summary = "fg-activation with a gradient learned from slopes as a control variate",
     .perturb = Perturb::kActivations,
     .has_guess = true},
    {.name = "bfg-learned",
     .label = "BFG-learned",
     .summary = "Biased FG: one slope, along that learned gradient",
     .perturb = Perturb::kActivations,
     .has_guess = true,
     .extra_passes = 1},
    {.name = "sofo",
     .label = "SOFO",
     .summary = "A Gauss-Newton step within the span of the directions"},
    {.name = "fg-range+learned",
     .label = "FG-range+learned",
     .summary = "fg-range with the control variate of fg+learned; mlp only",
     .perturb = Perturb::kRange,
     .has_guess = true},
});

constexpr auto kMethodNames = [] {
  std::array<std::string_view, kTraits.size()> words;
  std::ranges::transform(kTraits, words.begin(), &MethodTraits::name);
  return words;
}();

constexpr auto kOptimizerNames = std::to_array<std::string_view>({"sgd", "momentum", "adam"});

}  // namespace

std::span<const std::string_view> names(Method /*tag*/) { return kMethodNames; }
std::span<const std::string_view> names(OptimizerKind /*tag*/) { return kOptimizerNames; }

const MethodTraits& traits(Method method) { return kTraits.at(static_cast<size_t>(method)); }

int64_t passes_per_step(const MethodTraits& method, int64_t population) {
  const int64_t directions = method.has_population ? population : 1;
  return (method.true_gradient ? 3 : 0) + (method.slopes == Slopes::kDual ? 1 + directions : 0) +
         (method.slopes == Slopes::kAntithetic ? 2 * directions : 0) + method.extra_passes;
}

}  // namespace fwdgrad::apps
