#include "apps/mnist_compare/experiments/feasible.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace fwdgrad::apps {
namespace {

/// They take 8 GiB.
constexpr int64_t kMaxModelWeights = int64_t{1} << 31;
/// Their matrix takes 1 GiB.
constexpr int64_t kMaxDenseWeights = 16384;

void check_size(const Protocol& protocol, const Run& run, int64_t weights) {
  const auto model = run.width > 0 ? fmt::format("width {}", run.width) : "the model";
  if (weights > kMaxModelWeights) {
    throw std::invalid_argument(
        fmt::format("{} has {} weights, but the limit is {}", model, weights, kMaxModelWeights));
  }
  if (protocol.distribution == Distribution::kOrthogonal && run.population > weights) {
    throw std::invalid_argument(
        fmt::format("{} has {} weights, so it cannot have a population of {} orthogonal directions",
                    model, weights, run.population));
  }
  if (run.method == Method::kDenseControl && weights > kMaxDenseWeights) {
    throw std::invalid_argument(fmt::format(
        "fg+dense stores the square of the weights' number, so takes at most {}, but {} has {}",
        kMaxDenseWeights, model, weights));
  }
}

void check_simulation(const Protocol& protocol, Method method) {
  if (protocol.backend == Backend::kSimulated && method != Method::kBackprop &&
      method != Method::kForwardGradient) {
    throw std::invalid_argument(
        fmt::format("the simulated backend knows the law of fg, but not of {}", name_of(method)));
  }
}

void rehearse(const Experiment& experiment, const Run& run, int64_t batch_size) {
  const auto& examples = experiment.data.train;
  try {
    Trainer(experiment.protocol, run, experiment.architecture)
        .step(to_inputs(examples.images.slice(0, 0, batch_size)),
              examples.labels.slice(0, 0, batch_size));
  } catch (const c10::Error& error) {
    throw std::invalid_argument(fmt::format("{} cannot train this model on a batch of {}: {}",
                                            name_of(run.method), batch_size, error.msg()));
  }
}

}  // namespace

void check_feasible(const Experiment& experiment, const Grid& grid) {
  const auto& protocol = experiment.protocol;
  if (protocol.backend == Backend::kFused && protocol.model != kMlpModel) {
    throw std::invalid_argument("the fused backend takes only the mlp. Use --backend auto");
  }
  for (const auto method : grid.methods) {
    check_simulation(protocol, method);
  }
  for (const auto& run : grid.runs()) {
    check_size(protocol, run, experiment.architecture.size(run.width).weights);
  }

  const int64_t examples = experiment.data.train.size();
  const int64_t batch_size = std::min(protocol.batch_size, examples);
  Run run{.width = std::ranges::min(grid.widths)};
  // BatchNorm, for one, would fail at the end of an epoch, on a last batch of one example.
  if (examples % batch_size > 0 && protocol.steps(examples) > examples / batch_size) {
    rehearse(experiment, run, examples % batch_size);
  }
  for (const auto method : grid.methods) {
    run.method = method;
    // Only a step can tell whether the activations have room for so many independent directions.
    const auto [fewest, most] = std::ranges::minmax(grid.populations);
    const bool on_weights = traits(method).perturb == Perturb::kWeights;
    const int64_t population = on_weights ? std::min<int64_t>(fewest, 10) : most;
    run.population = traits(method).has_population ? population : 0;
    rehearse(experiment, run, batch_size);
  }
}

}  // namespace fwdgrad::apps
