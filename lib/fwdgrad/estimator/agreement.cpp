#include "fwdgrad/estimator/agreement.h"

#include <bit>
#include <string_view>

#include "fwdgrad/core/readout.h"
#include "fwdgrad/distributed/communicator.h"
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/runtime/generator_states.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::detail {
namespace {

/// The most values of one tensor that a step compares. The next step takes others.
constexpr int64_t kComparedValues = 2048;

uint64_t hash_of_bytes(const at::Tensor& tensor) {
  const auto values = tensor.contiguous().cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

/// Returns a hash of the shapes, and of evenly spaced values from a start that `key` chooses.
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

uint64_t hash_of_options(const Task& task) {
  const EstimatorOptions& options = task.options;
  const auto* best_step = std::get_if<BestStepAlongGuess>(&options.guess_use);
  const NoiseTraits noise = task.parts.noise->traits();
  const RuleTraits rule = task.options.rule->traits();
  return std::hash<std::string>()(task.parts.noise->name() + task.options.rule->name()) +
         hash_of_numbers(options.population, options.probe.index(), stencil_of(options.probe).span,
                         options.backend, options.reduced_draw, options.chunk_size,
                         options.guess != nullptr, options.guess_use.index(),
                         best_step != nullptr ? best_step->sigma : 0, options.problem_dims,
                         options.memory_budget, options.perturb, options.split_batch,
                         options.sharding.exchange, noise.distribution.has_value(),
                         noise.distribution.value_or(Distribution{}), noise.rank, rule.averages,
                         rule.projects, rule.needs_curvature, options.credit.index(),
                         discount_of(options.credit), options.whitening, options.normalise);
}

/// Returns a hash of the global generators that the loss may draw from. An `Mlp` draws from none.
uint64_t hash_of_generators(const Task& task) {
  return task.perceptron == nullptr ? GeneratorStates({task.weights.device}).hash() : 0;
}

std::vector<Fact> facts_of(const Task& task, uint64_t generators_at_start) {
  const Key key = task.key;
  std::vector<at::Tensor> batch;
  if (task.perceptron != nullptr) {
    batch.push_back(task.perceptron->inputs);
  }
  if (task.readout != nullptr) {
    batch.push_back(task.readout->targets);
  }
  const bool drew = hash_of_generators(task) != generators_at_start;
  return {
      {.hash = hash_of_options(task), .complaint = "its options. Give all the same"},
      {.hash = key.value,
       .complaint = "its seed or its step. Give all one seed, and load one checkpoint on all"},
      {.hash = static_cast<uint64_t>(thread_count()),
       .complaint = "its number of threads, so their weights would drift apart by rounding. Call "
                    "torch::set_num_threads alike on all"},
      {.hash =
           hash_of_samples(task.parameters, key) + (3 * hash_of_samples(task.model->buffers, key)),
       .complaint = "its weights or buffers. Start all from the same, take the same steps, and "
                    "run on one kind of processor"},
      {.hash = hash_of_samples(batch, key),
       .complaint = "its batch. Ranks share the population and not the data, so give all the same"},
      {.hash = drew ? generators_at_start : 0,
       .complaint = "the random numbers that the loss draws, as for dropout. Call "
                    "torch::manual_seed alike on all"},
  };
}

}  // namespace

Ranks ranks_of(const Task& task) {
  const Sharding& sharding = task.options.sharding;
  if (!sharding.communicator || sharding.communicator->size() == 1) {
    return {};
  }
  return {.communicator = sharding.communicator.get(),
          .exchange = sharding.exchange,
          .facts = [task, start = hash_of_generators(task)] { return facts_of(task, start); }};
}

void agree_on_directions(const Task& task, const Directions& directions) {
  // Standard noise of the library's own follows from the options and the key, which are compared.
  if (task.ranks.communicator != nullptr &&
      (task.options.noise || Sampler::of(directions) == nullptr)) {
    auto member =
        directions.members(static_cast<int64_t>(task.key.value % directions.population()), 1);
    const uint64_t drawn = hash_of_samples(member, task.key);
    for (auto& tensor : member) {
      tensor = tensor[0];
    }
    task.ranks.agree(
        {.hash = drawn + (3 * hash_of_samples(directions.rescale(member), task.key)),
         .complaint = "its guide or its noise. Give all the same settings, surrogates and state"});
  }
}

void agree_on_perceptron(const Task& task, const PerceptronBatch* recognised) {
  // Ranks that share a layer's rows would not notice different inputs by their losses.
  uint64_t hash = recognised != nullptr ? 1 : 0;
  if (recognised != nullptr && task.ranks.shares_rows(recognised->inputs)) {
    hash += hash_of_samples(recognised->inputs, task.key);
  }
  task.ranks.agree({.hash = hash,
                    .complaint = "its closure or its batch. Ranks share the population and not the "
                                 "data, so give all the same"});
}

void agree_on_coefficients(const Task& task, const at::Tensor& coefficients) {
  if (task.ranks.communicator != nullptr) {
    task.ranks.agree({.hash = hash_of_samples(coefficients, task.key),
                      .complaint = "its rule's coefficients. Give all the same rule, and let it "
                                   "depend on the readings alone"});
  }
}

}  // namespace fwdgrad::detail
