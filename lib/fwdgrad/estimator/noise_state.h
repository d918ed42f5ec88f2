// Keeps what a noise has learned: in an estimator's file, and when something fails.
#pragma once

#include <functional>

#include "fwdgrad/core/noise.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad::detail {

/// Runs `work`. If that throws, the noise gets back the state that it had.
void undo_on_throw(LearningNoise& noise, const std::function<void()>& work);

void save_noise(torch::serialize::OutputArchive& archive, const LearningNoise& noise);

/// Loads the noise, which is null if it does not learn, and then calls `load_rest`. If either
/// throws, the noise is left as it was.
void load_noise(torch::serialize::InputArchive& archive, LearningNoise* noise,
                const std::function<void()>& load_rest);

}  // namespace fwdgrad::detail
