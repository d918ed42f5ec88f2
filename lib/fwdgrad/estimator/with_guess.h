// An estimate that uses a guess.
#pragma once

#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

/// Asks the task's guess for m, puts that to its use, and tells the guess what came of it.
Estimate estimate_with_guess(Instrument& instrument);

}  // namespace fwdgrad::detail
