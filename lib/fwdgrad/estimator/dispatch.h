// Chooses the backend and the formula for a task.
#pragma once

#include <memory>

#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

std::unique_ptr<Instrument> instrument_for(const Task& task);

/// Call it under NoGradGuard.
Estimate estimate_with(Instrument& instrument);

}  // namespace fwdgrad::detail
