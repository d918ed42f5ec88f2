#include "fwdgrad/estimator/agreement.h"

#include <ATen/Context.h>

#include <bit>
#include <mutex>
#include <string_view>

#include "fwdgrad/backends/perceptron/perceptron_batch.h"
#include "fwdgrad/core/communicator.h"
#include "fwdgrad/core/parallel.h"
#include "fwdgrad/core/readout.h"

namespace fwdgrad::detail {
namespace {

/// The most values of one tensor that a step compares. The next step takes others.
constexpr int64_t kComparedValues = 2048;

uint64_t hash_of_bytes(const at::Tensor& tensor) {
  const auto values = tensor.contiguous().cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

/// Of the shapes, and of evenly spaced values from a start that `key` chooses.
uint64_t hash_of_samples(at::TensorList tensors, Key key) {
  Key hash;
  for (const auto& tensor : tensors) {
    for (const int64_t extent : tensor.sizes()) {
      hash = hash.fold(extent);
    }
    if (tensor.layout() == at::kStrided && tensor.numel() > 0) {
      const int64_t stride = (tensor.numel() + kComparedValues - 1) / kComparedValues;
      const auto start = static_cast<int64_t>(key.value % stride);
      hash = hash.fold(hash_of_bytes(tensor.reshape(-1).slice(0, start, std::nullopt, stride)));
    }
  }
  return hash.value;
}

template <typename... Numbers>
uint64_t hash_of_numbers(Numbers... numbers) {
  Key hash;
  ((hash = hash.fold(std::bit_cast<uint64_t>(static_cast<double>(numbers)))), ...);
  return hash.value;
}

uint64_t hash_of_options(const EstimatorOptions& options) {
  const Guide guide = options.guide.value_or(Guide{.history = 0});
  const auto* newton = std::get_if<GaussNewton>(&options.rule);
  const auto* best_step = std::get_if<BestStepAlongGuess>(&options.guess_use);
  return hash_of_numbers(options.population, options.probe.index(), stencil_of(options.probe).span,
                         options.distribution, options.backend, options.reduced_draw,
                         options.chunk_size, options.guess != nullptr, options.guess_use.index(),
                         best_step != nullptr ? best_step->sigma : 0, options.problem_dims,
                         options.memory_budget, options.rule.index(),
                         newton != nullptr ? newton->damping : 0, options.perturb, options.rank,
                         options.split_batch, guide.history, guide.mix, guide.scale, guide.unbiased,
                         guide.from_estimates, options.sharding.exchange);
}

/// Of the global generators that the loss may draw from. An `Mlp` draws from none.
uint64_t hash_of_generators(const Task& task) {
  Key hash;
  if (task.perceptron == nullptr) {
    for (const auto device : {at::Device(at::kCPU), task.parameters.front().device()}) {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::scoped_lock lock(generator.mutex());
      hash = hash.fold(hash_of_bytes(generator.get_state()));
    }
  }
  return hash.value;
}

std::vector<Fact> facts_of(const Task& task, uint64_t generators_at_start) {
  const Key key = task.sampler.key;
  std::vector<at::Tensor> batch;
  if (task.perceptron != nullptr) {
    batch.push_back(task.perceptron->inputs);
  }
  if (task.readout != nullptr) {
    batch.push_back(task.readout->targets);
  }
  const auto& guide = task.sampler.guide;
  const bool drew = hash_of_generators(task) != generators_at_start;
  return {
      {.hash = hash_of_options(task.options), .complaint = "its options. Give all the same"},
      {.hash = key.value,
       .complaint = "its seed or its step. Give all one seed, and load one checkpoint on all"},
      {.hash = static_cast<uint64_t>(thread_count()),
       .complaint = "its number of threads, so their weights would drift apart by rounding. Call "
                    "torch::set_num_threads alike on all"},
      {.hash = hash_of_samples(task.parameters, key) + (3 * hash_of_samples(task.buffers, key)),
       .complaint = "its weights or buffers. Start all from the same, take the same steps, and "
                    "run on one kind of processor"},
      {.hash = hash_of_samples(batch, key),
       .complaint = "its batch. Ranks share the population and not the data, so give all the same"},
      {.hash = guide ? hash_of_samples(guide->basis, key) : 0,
       .complaint = "its guide. Give all the same surrogates"},
      {.hash = drew ? generators_at_start : 0,
       .complaint = "the random numbers that the loss draws, as for dropout. Call "
                    "torch::manual_seed alike on all"},
  };
}

}  // namespace

Shard shard_of(const Task& task) {
  const Sharding& sharding = task.options.sharding;
  if (!sharding.communicator || sharding.communicator->size() == 1) {
    return {};
  }
  return {sharding, [&task, start = hash_of_generators(task)] { return facts_of(task, start); }};
}

}  // namespace fwdgrad::detail
