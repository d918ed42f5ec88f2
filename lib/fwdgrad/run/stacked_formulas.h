// The rules of stacked_rules.h. Those for values serve ES, and those for tangents serve FG.
#pragma once

#include "fwdgrad/run/stacked_rules.h"

namespace fwdgrad::detail::stacked {

/// For any operator that works entry by entry.
std::optional<Stacked> entrywise_values(const StackedCall& call);
std::optional<Stacked> attention_values(const StackedCall& call);
std::optional<Stacked> cross_entropy_values(const StackedCall& call);

/// For BatchNorm by its running statistics, in either kind of pass.
std::optional<Stacked> batch_norm(const StackedCall& call);

/// For a sum or a difference.
std::optional<Stacked> sum_tangents(const StackedCall& call);
std::optional<Stacked> product_tangents(const StackedCall& call);
/// For an entrywise operator that is linear in its first argument, if only that has a tangent.
std::optional<Stacked> linear_tangents(const StackedCall& call);
/// For an entrywise function of one tensor whose derivative is finite.
std::optional<Stacked> smooth_tangents(const StackedCall& call);
std::optional<Stacked> power_tangents(const StackedCall& call);
std::optional<Stacked> layer_norm_tangents(const StackedCall& call);
std::optional<Stacked> attention_tangents(const StackedCall& call);
std::optional<Stacked> cross_entropy_tangents(const StackedCall& call);

}  // namespace fwdgrad::detail::stacked
