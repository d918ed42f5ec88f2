#include "fwdgrad/experiments/method.h"

#include <array>

namespace fwdgrad::detail {
namespace {

constexpr auto kMethodNames =
    std::to_array<std::string_view>({"bp", "fg", "es", "fg+bootstrap", "fg+diag", "fg+bias",
                                     "fg+diag+bias", "fg+dense", "fg+sg", "sg", "bfg"});

constexpr std::array<MethodTraits, kMethodNames.size()> kTraits{{
    {.label = "BP", .has_population = false, .has_guess = false, .true_gradient = true},
    {.label = "FG", .has_guess = false},
    {.label = "ES", .has_guess = false},
    {.label = "FG+bootstrap"},
    {.label = "FG+diag"},
    {.label = "FG+bias"},
    {.label = "FG+diag+bias"},
    {.label = "FG+dense"},
    {.label = "FG+SG (oracle)", .true_gradient = true},
    {.label = "SG (oracle)", .has_population = false, .true_gradient = true},
    {.label = "BFG (oracle)", .has_population = false, .true_gradient = true},
}};

constexpr auto kOptimizerNames = std::to_array<std::string_view>({"sgd", "momentum", "adam"});

}  // namespace

std::span<const std::string_view> names(Method /*tag*/) { return kMethodNames; }
std::span<const std::string_view> names(OptimizerKind /*tag*/) { return kOptimizerNames; }

const MethodTraits& traits(Method method) { return kTraits.at(static_cast<size_t>(method)); }

}  // namespace fwdgrad::detail
