// An estimate that uses a guess.
#pragma once

#include "fwdgrad/core/guess.h"
#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

/// Asks `guess` for m, puts that to `use`, and tells the guess what came of it.
Estimate guided_estimate(Instrument& instrument, const Sampler& sampler, Guess& guess,
                         const GuessUse& use);

}  // namespace fwdgrad::detail
