// Runs simulations through the library's own Estimator, guesses and optimisers.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>

#include "apps/paper_figures/simulation.h"

namespace fwdgrad::apps {

/// All rates and repeats advance as one tensor of independent problems. The result follows from
/// `seed` and the simulation alone. Calls `on_step`, if given, after each step.
FinalLosses run_simulation(const Simulation& simulation, uint64_t seed, c10::Device device,
                           const std::function<void()>& on_step = {});

}  // namespace fwdgrad::apps
