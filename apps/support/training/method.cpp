#include "apps/support/training/method.h"

#include <algorithm>
#include <array>

namespace fwdgrad::apps {
namespace {

constexpr MethodTraits traits_of(const NamedMethod& method) {
  const bool follows_guess = !std::holds_alternative<ControlVariate>(method.guess_use);
  const bool antithetic = std::holds_alternative<Antithetic>(method.probe);
  const Slopes slopes = antithetic ? Slopes::kAntithetic : Slopes::kDual;
  // An oracle learns nothing from slopes, so a method that only follows it draws no directions.
  const bool has_population = method.forward_only() || !follows_guess;
  // ES on activations needs the unperturbed pass, and a slope along a guess takes a pass of its
  // own.
  const bool one_more_pass =
      (antithetic && method.perturb != Perturb::kWeights) || (follows_guess && has_population);
  return {.id = method.id,
          .name = method.name,
          .label = method.label,
          .summary = method.description,
          .slopes = std::holds_alternative<GuessAlone>(method.guess_use) ? Slopes::kNone : slopes,
          .perturb = method.perturb,
          .has_population = has_population,
          .takes_distribution = has_population && !method.distribution,
          .low_rank = method.low_rank,
          .damped = method.rule == RuleKind::kGaussNewton,
          .has_guess = method.guess != GuessKind::kNone,
          .true_gradient = !method.forward_only(),
          .extra_passes = one_more_pass ? 1 : 0};
}

/// In the order of `Method`.
constexpr auto kTraits = [] {
  std::array<MethodTraits, 1 + kNamedMethods.size()> all{};
  all.front() = {.name = "bp",
                 .label = "BP",
                 .summary = "Backpropagation",
                 .slopes = Slopes::kNone,
                 .has_population = false,
                 .true_gradient = true};
  std::ranges::transform(kNamedMethods, all.begin() + 1, traits_of);
  return all;
}();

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
