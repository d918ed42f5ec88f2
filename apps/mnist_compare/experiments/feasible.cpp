#include "apps/mnist_compare/experiments/feasible.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "apps/support/memory.h"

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

void check_method(const Protocol& protocol, Method method) {
  const auto refuse = [&](std::string_view cause) {
    throw std::invalid_argument(fmt::format("{} cannot train {}", name_of(method), cause));
  };
  if (protocol.backend == Backend::kSimulated && method != Method::kBackprop &&
      method != Method::kForwardGradient) {
    throw std::invalid_argument(
        fmt::format("the simulated backend knows the law of fg, but not of {}", name_of(method)));
  }
  const Perturb perturb = traits(method).perturb;
  if (perturb == Perturb::kRange || perturb == Perturb::kTranspose) {
    if (protocol.model != kMlpModel) {
      refuse("this model: it is for the mlp only");
    } else if (protocol.backend == Backend::kTorch) {
      refuse("on --backend torch. Use --backend auto");
    }
  }
  const Distribution distribution = protocol.distribution;
  if (protocol.backend == Backend::kSimulated && method == Method::kForwardGradient &&
      distribution != Distribution::kGaussian) {
    throw std::invalid_argument(
        "the simulated backend knows the law of fg only for --distribution gaussian");
  }
  if (traits(method).low_rank && distribution != Distribution::kGaussian &&
      distribution != Distribution::kRademacher) {
    refuse("with that --distribution: it takes gaussian or rademacher");
  }
}

/// A bound from below, so that no run that fits is refused.
double least_bytes(const Experiment& experiment, const Run& run) {
  const auto& protocol = experiment.protocol;
  const auto& method = traits(run.method);
  const ModelSize size = experiment.architecture.size(run.width);
  const auto weights = static_cast<double>(size.weights);
  const auto members = static_cast<double>(run.population);
  // Each weight has a gradient, and one moment for momentum or two for Adam.
  double values = weights * (2 + static_cast<int>(protocol.optimizer));
  if (!protocol.model_is_file()) {
    const int64_t batch_size = std::min(protocol.batch_size, experiment.data.train.size());
    values += static_cast<double>(batch_size) * static_cast<double>(run.width);
  }
  if (method.takes_distribution && method.perturb == Perturb::kWeights &&
      protocol.distribution == Distribution::kOrthogonal) {
    values += 2 * members * weights;  // The directions, before and after their QR decomposition.
  }
  if (method.damped) {
    values += 2 * members * members;  // The curvature and its Cholesky factor.
  }
  return values * (protocol.model_is_file() ? 2 : 4);  // A model's file may be in half precision.
}

bool has_room(double bytes, at::Device device) {
  if (bytes > (device.is_cpu() ? machine_memory() : 0x1p62)) {
    return false;
  }
  // This meets any limit on the process or the GPU. Memory that is never touched costs nothing.
  try {
    return at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).device(device)).defined();
  } catch (const c10::Error&) {
    return false;
  }
}

void check_memory(const Experiment& experiment, const std::vector<Run>& runs) {
  const auto needs = [&](const Run& run) { return least_bytes(experiment, run); };
  const Run largest = std::ranges::max(runs, {}, needs);
  if (!has_room(needs(largest), experiment.data.train.images.device())) {
    refuse_for_memory(
        experiment.protocol, largest,
        fmt::format("needs {:.1f} GiB or more, which it cannot have", needs(largest) / 0x1p30));
  }
}

void rehearse(const Experiment& experiment, const Run& run, int64_t batch_size) {
  const auto& examples = experiment.data.train;
  try {
    Trainer(experiment.protocol, run, experiment.architecture)
        .step(to_inputs(examples.images.slice(0, 0, batch_size)),
              examples.labels.slice(0, 0, batch_size));
  } catch (const std::exception& error) {
    if (is_out_of_memory(error)) {
      refuse_for_memory(experiment.protocol, run);
    }
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    throw std::invalid_argument(fmt::format("{} cannot train this model on a batch of {}: {}",
                                            name_of(run.method), batch_size,
                                            own != nullptr ? own->msg() : error.what()));
  }
}

}  // namespace

void refuse_for_memory(const Protocol& protocol, const Run& run, std::string_view fault) {
  const auto width = run.width > 0 ? fmt::format(", width {}", run.width) : "";
  const bool orthogonal =
      traits(run.method).takes_distribution && protocol.distribution == Distribution::kOrthogonal;
  throw std::runtime_error(fmt::format(
      "not enough memory: {}{} {}. Lower {}{}--batch-size{}", run.series_label(protocol.backend),
      width, fault, run.width > 0 ? "--widths or " : "",
      run.population > 0 ? "--populations or " : "",
      orthogonal ? ", or choose a --distribution that need not be stored" : ""));
}

void check_feasible(const Experiment& experiment, const Grid& grid) {
  const auto& protocol = experiment.protocol;
  if (protocol.backend == Backend::kFused && protocol.model != kMlpModel) {
    throw std::invalid_argument("the fused backend takes only the mlp. Use --backend auto");
  }
  for (const auto method : grid.methods) {
    check_method(protocol, method);
  }
  const auto runs = grid.runs();
  for (const auto& run : runs) {
    check_size(protocol, run, experiment.architecture.size(run.width).weights);
  }
  check_memory(experiment, runs);

  const int64_t examples = experiment.data.train.size();
  const int64_t batch_size = std::min(protocol.batch_size, examples);
  const auto [narrowest, widest] = std::ranges::minmax(grid.widths);
  // BatchNorm, for one, would fail at the end of an epoch, on a last batch of one example.
  if (examples % batch_size > 0 && protocol.steps(examples) > examples / batch_size) {
    rehearse(experiment, {.width = narrowest}, examples % batch_size);
  }
  for (const auto method : grid.methods) {
    // Only a step can tell whether the activations have room for so many independent directions.
    const auto [fewest, most] = std::ranges::minmax(grid.populations);
    const bool on_weights = traits(method).perturb == Perturb::kWeights;
    const int64_t population = on_weights ? std::min<int64_t>(fewest, 10) : most;
    for (const int64_t width : std::set{narrowest, widest}) {
      rehearse(experiment,
               {.method = method,
                .population = traits(method).has_population ? population : 0,
                .width = width},
               batch_size);
    }
  }
}

}  // namespace fwdgrad::apps
