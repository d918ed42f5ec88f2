#include "apps/paper_figures/simulator.h"

#include <bit>
#include <cmath>

#include "apps/support/training/presets.h"
#include "fwdgrad/guesses/synthetic.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/objectives/quadratic.h"
#include "fwdgrad/optim/bfg.h"
#include "fwdgrad/optim/rates.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::apps {
namespace {

detail::Key key_of(const Simulation& simulation, uint64_t seed) {
  return detail::Key{seed}
      .fold(detail::Purpose::kRun)
      .fold(traits(simulation.method).id)
      .fold(static_cast<uint64_t>(simulation.optimizer))
      .fold(std::bit_cast<uint64_t>(simulation.beta))
      .fold(simulation.dimension)
      .fold(std::bit_cast<uint64_t>(simulation.smallest_eigenvalue))
      .fold(static_cast<uint64_t>(simulation.start))
      .fold(simulation.steps);
}

/// `[rates, runs, D]`.
at::Tensor starting_points(const Simulation& simulation, detail::Key key, at::Device device) {
  auto x =
      at::zeros({std::ssize(simulation.learning_rates), simulation.runs(), simulation.dimension},
                at::dtype(at::kDouble).device(device));
  if (simulation.start == Start::kRandomUnit) {
    x.copy_(detail::noise_tensor({.key = key.fold(detail::Purpose::kWeights).value},
                                 simulation.runs(), simulation.dimension, device));
    return x.div_(x.norm(2, -1, /*keepdim=*/true));
  }
  (simulation.start == Start::kOnes ? x : x.select(-1, 0)).fill_(1);
  return x;
}

/// Each rate and each run is an independent problem, which starts from its row of `start`.
EstimatorOptions options_of(const Simulation& simulation, const at::Tensor& start, uint64_t seed) {
  const NamedMethod& method =
      named_method(simulation.method == Method::kBackprop ? "fg" : name_of(simulation.method));
  auto options = method_options(method.name, ModelSize(simulation.dimension, 0),
                                {.seed = seed, .guess_beta = simulation.beta});
  options.problem_dims = 2;
  options.batched = false;  // With one direction there is nothing to batch.
  if (simulation.misaligned && method.guess == GuessKind::kOracle) {
    const auto first_guess = at::zeros_like(start);
    first_guess.select(-1, 1).fill_(1);
    options.guess = std::make_shared<SyntheticGuess>(SyntheticGuessOptions{
        .source = true_gradient_oracle, .beta = simulation.beta, .start = first_guess});
  }
  return options;
}

FinalLosses to_rows(const at::Tensor& losses) {
  const auto values = losses.masked_fill(losses.isnan(), HUGE_VAL).cpu().contiguous();
  FinalLosses rows;
  for (const auto& row : values.unbind()) {
    const std::span<const double> runs(row.const_data_ptr<double>(), row.numel());
    rows.emplace_back(runs.begin(), runs.end());
  }
  return rows;
}

}  // namespace

FinalLosses run_simulation(const Simulation& simulation, uint64_t seed, c10::Device device,
                           const std::function<void()>& on_step) {
  const detail::Key key = key_of(simulation, seed);
  const auto start = starting_points(simulation, key, device);
  const auto quadratic =
      Quadratic::diagonal(start, at::logspace(std::log10(simulation.smallest_eigenvalue), 0,
                                              simulation.dimension, /*base=*/10, start.options()));
  const auto loss = [&] { return quadratic->forward(); };
  const auto parameters = quadratic->parameters();
  const auto rates = at::tensor(simulation.learning_rates, start.options());

  const auto options = options_of(simulation, start, key.value);
  Estimator estimator(parameters, options);
  const auto optimizer = simulation.method == Method::kBiased
                             ? std::make_unique<optim::BFG>(parameters, 1.0, options)
                             : make_optimizer(simulation.optimizer, parameters, 1, simulation.beta);

  for (int64_t step = 0; step < simulation.steps; ++step) {
    optimizer->zero_grad();
    torch::optim::Optimizer::LossClosure closure;
    if (simulation.method == Method::kBiased) {
      closure = loss;
    } else if (simulation.method == Method::kBackprop) {
      loss().sum().backward();
    } else {
      estimator.backward(loss);
    }
    optim::step_with_learning_rates(*optimizer, rates, closure);
    if (on_step) {
      on_step();
    }
  }
  return to_rows(loss().detach());
}

}  // namespace fwdgrad::apps
