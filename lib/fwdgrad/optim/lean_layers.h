// A step of `LeanES` on activations. Each layer's noise is made as the layer runs, and again when
// its weight is updated, so that no more than one layer's noise and update exist at a time.
#pragma once

#include <functional>

#include "fwdgrad/estimator/task.h"
#include "fwdgrad/run/lean_update.h"

namespace fwdgrad::detail {

/// `update_for` returns the update of the parameter in a place, apart from what the step finds out.
Estimate lean_step_on_layers(const Task& task, const std::function<LeanUpdate(size_t)>& update_for);

}  // namespace fwdgrad::detail
