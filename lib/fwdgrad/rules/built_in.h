// The rules that the alternatives of `Rule` stand for.
#pragma once

#include <memory>

#include "fwdgrad/core/rule.h"

namespace fwdgrad::detail {

/// Throws if one of the rule's numbers is out of range.
std::shared_ptr<const CoefficientRule> built_in_rule(const Rule& rule);

}  // namespace fwdgrad::detail
