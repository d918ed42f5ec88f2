// The part of an estimator's file that holds what its noise has learned.
#pragma once

#include <functional>

#include "fwdgrad/core/archive.h"
#include "fwdgrad/core/noise.h"

namespace fwdgrad::detail {

void save_noise(torch::serialize::OutputArchive& archive, const LearningNoise& noise);

/// Loads the noise, which is null if it does not learn, and then calls `load_rest`. If either
/// throws, the noise is left as it was.
void load_noise(torch::serialize::InputArchive& archive, LearningNoise* noise,
                const std::function<void()>& load_rest);

}  // namespace fwdgrad::detail
