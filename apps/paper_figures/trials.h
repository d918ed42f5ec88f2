// How often correct code fails a figure's claims by chance.
#pragma once

#include <cstdint>
#include <vector>

#include "apps/paper_figures/figures.h"

namespace fwdgrad::apps {

/// The simulations that `reproduce` asks for.
std::vector<Simulation> simulations_of(Reproduce reproduce);

/// Calls `on_trial` with each of `trials` independent reproductions. Each simulation runs once,
/// with the repeats of all the trials side by side, which a GPU does in little more time than one
/// takes.
void run_trials(Reproduce reproduce, const Simulate& simulate, int64_t trials,
                const std::function<void(int64_t, const FigureResult&)>& on_trial);

}  // namespace fwdgrad::apps
