#include "apps/mnist_compare/experiments/training.h"

#include <fmt/ranges.h>
#include <torch/serialize/archive.h>

#include <cmath>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "apps/mnist_compare/experiments/examples.h"
#include "apps/mnist_compare/experiments/rate_search.h"
#include "apps/support/report/file_contents.h"
#include "apps/support/report/output_file.h"
#include "apps/support/training/archive_check.h"
#include "apps/support/training/presets.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kCurvePoints = 100;
constexpr int64_t kDiagnosisPoints = 10;
constexpr int64_t kEvaluationBatch = 500;
constexpr std::string_view kCheckpointName = "mnist_compare's checkpoint";
/// A child of a run's shared key, clear of every `Purpose`.
constexpr uint64_t kDropoutLabel = ~uint64_t{0};

Scores evaluate(const Network& network, const Examples& examples) {
  const at::NoGradGuard no_graph;
  network.module->eval();
  Scores totals;
  for (int64_t first = 0; first < examples.size(); first += kEvaluationBatch) {
    const int64_t end = first + kEvaluationBatch;
    const auto logits =
        network.logits(to_inputs(examples.images.slice(0, first, end))).to(at::kFloat);
    const auto labels = examples.labels.slice(0, first, end);
    totals.loss += at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum).item<double>();
    totals.accuracy += logits.argmax(1).eq(labels).sum().item<double>();
  }
  network.module->train();
  const auto size = static_cast<double>(examples.size());
  return {.loss = totals.loss / size, .accuracy = totals.accuracy / size};
}

bool has_diverged(double loss) { return !(loss <= kDivergedLoss); }

int64_t divide_up(int64_t total, int64_t parts) { return (total + parts - 1) / parts; }

void seed_global_generator(at::Device device, detail::Key key) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(key.value);
}

void save_outcome(const Outcome& outcome, torch::serialize::OutputArchive& archive) {
  std::vector<double> curve;
  for (const auto& point : outcome.curve) {
    curve.insert(curve.end(), {static_cast<double>(point.step), point.batch_loss});
  }
  std::vector<double> accuracies;
  for (const auto& point : outcome.accuracies) {
    accuracies.insert(accuracies.end(),
                      {static_cast<double>(point.step), point.seconds, point.accuracy});
  }
  std::vector<double> diagnoses;
  for (const auto& point : outcome.diagnoses) {
    diagnoses.push_back(static_cast<double>(point.step));
    for (const auto& [name, field] : kDiagnosisFields) {
      diagnoses.push_back(point.*field);
    }
  }
  archive.write("diagnoses", c10::IValue(diagnoses));
  archive.write("curve", c10::IValue(curve));
  archive.write("accuracies", c10::IValue(accuracies));
  archive.write("steps", c10::IValue(outcome.steps));
  archive.write("train_seconds", c10::IValue(outcome.train_seconds));
  archive.write("cpu_seconds", c10::IValue(outcome.cpu_seconds));
  archive.write("peak_mib", c10::IValue(outcome.peak_mib));
  archive.write("sigma_too_small", c10::IValue(outcome.sigma_too_small));
}

c10::IValue saved_value(torch::serialize::InputArchive& archive, const char* name) {
  c10::IValue value;
  archive.read(name, value);
  return value;
}

void load_outcome(torch::serialize::InputArchive& archive, Outcome& outcome) {
  const auto curve = saved_value(archive, "curve").toDoubleVector();
  for (size_t i = 0; i + 1 < curve.size(); i += 2) {
    outcome.curve.push_back({.step = std::llround(curve[i]), .batch_loss = curve[i + 1]});
  }
  const auto points = saved_value(archive, "accuracies").toDoubleVector();
  for (size_t i = 0; i + 2 < points.size(); i += 3) {
    outcome.accuracies.push_back(
        {.step = std::llround(points[i]), .seconds = points[i + 1], .accuracy = points[i + 2]});
  }
  const auto diagnoses = saved_value(archive, "diagnoses").toDoubleVector();
  for (size_t i = 0; i + kDiagnosisFields.size() < diagnoses.size();) {
    DiagnosisPoint point{.step = std::llround(diagnoses[i++])};
    for (const auto& [name, field] : kDiagnosisFields) {
      point.*field = diagnoses[i++];
    }
    outcome.diagnoses.push_back(point);
  }
  outcome.steps = saved_value(archive, "steps").toInt();
  outcome.train_seconds = saved_value(archive, "train_seconds").toDouble();
  outcome.cpu_seconds = saved_value(archive, "cpu_seconds").toDouble();
  outcome.peak_mib = saved_value(archive, "peak_mib").toDouble();
  outcome.sigma_too_small = saved_value(archive, "sigma_too_small").toBool();
}

}  // namespace

Training::Training(const Experiment& experiment, const Run& run)
    : experiment_(experiment),
      steps_(experiment.protocol.steps(experiment.data.train.size())),
      trainer_(experiment.protocol, run, experiment.architecture, experiment.sharding),
      outcome_{.run = run,
               .guess_beta = guess_beta_for(experiment.protocol, run,
                                            experiment.architecture.size(run.width)),
               .cpu_seconds = 0} {}

void Training::step() {
  meter_.start();
  const Run& run = outcome_.run;
  const auto& examples = experiment_.data.train;
  const auto batch = next_batch();
  // Ranks compare both generators, whichever the model draws from.
  const detail::Key dropout =
      shared_key(experiment_.protocol, run).fold(kDropoutLabel).fold(outcome_.steps);
  seed_global_generator(at::kCPU, dropout);
  if (!batch.is_cpu()) {
    seed_global_generator(batch.device(), dropout);
  }
  trainer_.set_learning_rate(run.learning_rate *
                             experiment_.protocol.rate_factor(outcome_.steps, steps_));
  const auto inputs = to_inputs(examples.images.index_select(0, batch));
  const auto labels = examples.labels.index_select(0, batch);
  if (experiment_.diagnosis_samples > 0 &&
      outcome_.steps % divide_up(steps_, kDiagnosisPoints) == 0) {
    meter_.stop(outcome_);
    add_diagnosis(inputs, labels);
    meter_.start();
  }
  const auto estimate = trainer_.step(inputs, labels);
  if (++outcome_.steps == 1 && traits(run.method).slopes == Slopes::kAntithetic) {
    outcome_.sigma_too_small = 2 * estimate.zero_slopes() > estimate.slopes.numel();
  }
  const auto loss = estimate.loss.item<double>();
  outcome_.backend = estimate.backend;
  outcome_.diverged = has_diverged(loss);
  add_to_curves(loss);
}

at::Tensor Training::next_batch() {
  const auto& examples = experiment_.data.train;
  const int64_t size = experiment_.protocol.batch_size;
  const int64_t batches = divide_up(examples.size(), size);
  const int64_t batch = outcome_.steps % batches;
  if (batch == 0 || !order_.defined()) {
    const detail::Key key =
        shared_key(experiment_.protocol, outcome_.run).fold(detail::Purpose::kBatchOrder);
    order_ = shuffled_indices(examples.size(), key.fold(outcome_.steps / batches))
                 .to(examples.labels.device(), at::kLong, /*non_blocking=*/true);
  }
  return order_.slice(0, batch * size, (batch + 1) * size);
}

void Training::add_diagnosis(const at::Tensor& inputs, const at::Tensor& labels) {
  if (const auto found = trainer_.diagnose(inputs, labels, experiment_.diagnosis_samples)) {
    outcome_.diagnoses.push_back(
        {.step = outcome_.steps,
         .gradient_norm = found->gradient_norm,
         .gain = found->gain.value,
         .gain_error = found->gain.standard_error,
         .squared_bias = found->squared_bias.value,
         .squared_bias_error = found->squared_bias.standard_error,
         .variance = found->variance.value,
         .variance_error = found->variance.standard_error,
         .predicted_variance = found->predicted_variance.value_or(std::nan("")),
         .cosine = found->cosine.value,
         .cosine_error = found->cosine.standard_error});
  }
}

void Training::add_to_curves(double loss) {
  const int64_t step = outcome_.steps;
  const auto due = [&](int64_t points) { return done() || step % divide_up(steps_, points) == 0; };
  loss_sum_ += loss;
  if (due(kCurvePoints)) {
    const int64_t count = step - (outcome_.curve.empty() ? 0 : outcome_.curve.back().step);
    outcome_.curve.push_back(
        {.step = step, .batch_loss = std::exchange(loss_sum_, 0) / static_cast<double>(count)});
  }
  if (experiment_.accuracy_points > 0 && !outcome_.diverged && due(experiment_.accuracy_points)) {
    meter_.stop(outcome_);
    outcome_.accuracies.push_back(
        {.step = step,
         .seconds = outcome_.train_seconds,
         .accuracy = evaluate(network(), experiment_.data.test).accuracy});
  }
}

const Outcome& Training::finish() {
  meter_.stop(outcome_);
  if (!experiment_.data.train.images.is_cpu()) {
    outcome_.peak_mib = std::nan("");  // The meter cannot see a GPU's memory.
  }
  if (!outcome_.diverged) {
    // No batch has seen the last step's weights yet.
    const double loss = evaluate(network(), experiment_.data.train).loss;
    outcome_.diverged = has_diverged(loss);
    if (!outcome_.diverged) {
      const auto test = evaluate(network(), experiment_.data.test);
      outcome_.train_loss = loss;
      outcome_.test_accuracy = test.accuracy;
      outcome_.test_loss = test.loss;
    }
  }
  return outcome_;
}

// The number of examples tells a trial on the validation split from the run that follows it.
std::string Training::identity() const {
  const Run& run = outcome_.run;
  return fmt::format("{} {} {} {} {} {}", name_of(run.method), run.population, run.width,
                     run.learning_rate, run.repeat, experiment_.data.train.size());
}

void Training::save(const std::filesystem::path& path) {
  TORCH_INTERNAL_ASSERT(!done());
  meter_.stop(outcome_);
  torch::serialize::OutputArchive archive(std::make_shared<torch::jit::CompilationUnit>());
  ArchiveHeader{.name = kCheckpointName}.write(archive);
  archive.write("run", c10::IValue(identity()));
  archive.write("loss_sum", c10::IValue(loss_sum_));
  save_outcome(outcome_, archive);
  trainer_.save(archive);
  replace_file(path, [&](const ByteSink& sink) { archive.save_to(sink); });
}

bool Training::load(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) {
    return false;
  }
  try {
    const auto bytes = read_bytes(path);
    check_archive(bytes);
    return load_bytes(bytes);
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("cannot read {:?}; delete it to start that run again: {}",
                                         path.string(), error.what()));
  }
}

bool Training::load_bytes(std::string_view bytes) {
  torch::serialize::InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), experiment_.data.train.labels.device());
  ArchiveHeader{.name = kCheckpointName}.check(archive);
  if (saved_value(archive, "run").toStringRef() != identity()) {
    return false;
  }
  loss_sum_ = saved_value(archive, "loss_sum").toDouble();
  load_outcome(archive, outcome_);
  trainer_.load(archive);
  return true;
}

}  // namespace fwdgrad::apps
