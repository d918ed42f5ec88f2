#include "fwdgrad/experiments/train.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <stdexcept>

#include "fwdgrad/experiments/trainer.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kCurvePoints = 100;
constexpr int64_t kEvaluationBatch = 500;
/// Their matrix takes 1 GiB.
constexpr int64_t kMaxDenseWeights = 16384;

/// A Fisher-Yates shuffle. std::shuffle's result differs between standard libraries.
at::Tensor shuffled_indices(int64_t size, Key key) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < size; ++i) {
    std::swap(order[i], order[key.fold(i).value % (i + 1)]);
  }
  return at::tensor(order);
}

struct Scores {
  double loss;
  double accuracy;
};

Scores evaluate(const Mlp& model, const Examples& examples) {
  const at::NoGradGuard no_graph;
  Scores totals{.loss = 0, .accuracy = 0};
  for (int64_t first = 0; first < examples.size(); first += kEvaluationBatch) {
    const int64_t end = first + kEvaluationBatch;
    const auto logits = model->forward(to_inputs(examples.images.slice(0, first, end)));
    const auto labels = examples.labels.slice(0, first, end);
    totals.loss += at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum).item<double>();
    totals.accuracy += logits.argmax(1).eq(labels).sum().item<double>();
  }
  const auto size = static_cast<double>(examples.size());
  return {.loss = totals.loss / size, .accuracy = totals.accuracy / size};
}

bool has_diverged(double loss) { return !(loss <= kDivergedLoss); }

void take_steps(const Protocol& protocol, const Examples& examples, Trainer& trainer,
                Outcome& outcome, const std::function<void()>& on_step) {
  const int64_t steps = protocol.steps(examples.size());
  const int64_t steps_per_point = (steps + kCurvePoints - 1) / kCurvePoints;
  const Key order_key = shared_key(protocol, outcome.run).fold(Purpose::kBatchOrder);
  double loss_sum = 0;
  for (int64_t epoch = 0; epoch < protocol.epochs; ++epoch) {
    const auto order = shuffled_indices(examples.size(), order_key.fold(epoch));
    for (const auto& batch : order.to(examples.labels.device()).split(protocol.batch_size)) {
      const auto estimate = trainer.step(to_inputs(examples.images.index_select(0, batch)),
                                         examples.labels.index_select(0, batch));
      if (++outcome.steps == 1 && outcome.run.method == Method::kEvolutionStrategy) {
        outcome.sigma_too_small = 2 * estimate.zero_slopes() > outcome.run.population;
      }
      const auto loss = estimate.loss.item<double>();
      outcome.backend = estimate.backend;
      outcome.diverged = has_diverged(loss);
      if (on_step) {
        on_step();
      }

      loss_sum += loss;
      const bool last = outcome.diverged || outcome.steps == steps;
      if (last || outcome.steps % steps_per_point == 0) {
        const auto count = static_cast<double>(1 + ((outcome.steps - 1) % steps_per_point));
        outcome.curve.push_back(
            {.step = outcome.steps, .batch_loss = std::exchange(loss_sum, 0) / count});
      }
      if (last) {
        return;
      }
    }
  }
}

}  // namespace

void check_feasible(const Protocol& protocol, const Grid& grid, const Dataset& data) {
  for (const auto& run : grid.runs()) {
    const int64_t weights = run.weights(data.pixels(), data.classes);
    if (protocol.distribution == Distribution::kOrthogonal && run.population > weights) {
      throw std::invalid_argument(fmt::format(
          "width {} has {} weights, so it cannot have a population of {} orthogonal directions",
          run.width, weights, run.population));
    }
    if (run.method == Method::kDenseControl && weights > kMaxDenseWeights) {
      throw std::invalid_argument(
          fmt::format("fg+dense stores the square of the weights' number, so takes at most {}, but "
                      "width {} has {}",
                      kMaxDenseWeights, run.width, weights));
    }
  }
}

Outcome train(const Protocol& protocol, const Run& run, const Dataset& data,
              const std::function<void()>& on_step) {
  Trainer trainer(protocol, run, data.pixels(), data.classes, data.train.images.device());
  Outcome outcome{.run = run,
                  .guess_beta = guess_beta_for(protocol, run, data.pixels(), data.classes)};
  const auto start = std::chrono::steady_clock::now();
  take_steps(protocol, data.train, trainer, outcome, on_step);
  outcome.train_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  if (!outcome.diverged) {
    // No batch has seen the last step's weights yet.
    const double loss = evaluate(trainer.model(), data.train).loss;
    outcome.diverged = has_diverged(loss);
    if (!outcome.diverged) {
      outcome.train_loss = loss;
      outcome.test_accuracy = evaluate(trainer.model(), data.test).accuracy;
    }
  }
  return outcome;
}

}  // namespace fwdgrad::detail
