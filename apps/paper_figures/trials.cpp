#include "apps/paper_figures/trials.h"

namespace fwdgrad::apps {

std::vector<Simulation> simulations_of(Reproduce reproduce) {
  std::vector<Simulation> asked;
  reproduce([&](const Simulation& simulation) {
    asked.push_back(simulation);
    return FinalLosses(simulation.learning_rates.size(), std::vector<double>(simulation.runs(), 1));
  });
  return asked;
}

void run_trials(Reproduce reproduce, const Simulate& simulate, int64_t trials,
                const std::function<void(int64_t, const FigureResult&)>& on_trial) {
  std::vector<FinalLosses> pools;
  for (auto simulation : simulations_of(reproduce)) {
    simulation.repeats *= trials;
    pools.push_back(simulate(simulation));
  }
  for (int64_t trial = 0; trial < trials; ++trial) {
    auto pool = pools.begin();
    on_trial(trial, reproduce([&](const Simulation& simulation) {
               FinalLosses share;
               for (const auto& row : *pool++) {
                 const auto first =
                     row.begin() + (simulation.random() ? trial * simulation.repeats : 0);
                 share.emplace_back(first, first + simulation.runs());
               }
               return share;
             }));
  }
}

}  // namespace fwdgrad::apps
