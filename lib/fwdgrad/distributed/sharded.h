// Shares a population among ranks. Noise is addressed by member and never by rank, so any rank can
// draw any member, and the way in which they are divided changes an estimate only by rounding.
#pragma once

#include <memory>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/distributed/ranks.h"

namespace fwdgrad::detail {

/// Returns a measurer that gives `whole` only this rank's members, and yet answers for all of them.
/// It must be asked for the whole population. With one process, it is `whole` itself.
std::unique_ptr<Measurer> sharded(std::unique_ptr<Measurer> whole, const Ranks& ranks);

}  // namespace fwdgrad::detail
