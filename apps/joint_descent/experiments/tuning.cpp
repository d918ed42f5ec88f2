#include "apps/joint_descent/experiments/tuning.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/tensor.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <optional>
#include <stdexcept>

#include "apps/support/datasets/dataset.h"
#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/joint/joint.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::apps {

struct TuningData {
  Examples train;
  Examples validation;
  Examples test;
  int64_t classes = 0;
};

namespace {

constexpr int64_t kTuningWidth = 64;
constexpr int64_t kTuningBatch = 64;
constexpr int64_t kRoundImages = 512;
/// A forward pass on this many images costs as much as a training step by backprop.
constexpr double kImagesPerStep = 192;

constexpr std::array kGridRates{1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0};
/// The grid and the race choose on this many images, which cost about this many steps.
constexpr int64_t kChoiceImages = 2000;
constexpr int64_t kChoiceCost = 10;
/// The search for FG's best rate multiplies the grid's winner by these, as well as by 1. Most are
/// lower, since a short run favours a high rate.
constexpr std::array kNearbyFactors{0.25, 0.5, 0.7, 1.4, 2.0};

Examples slice_of(const Examples& examples, int64_t begin, int64_t end) {
  return {.images = examples.images.slice(0, begin, end),
          .labels = examples.labels.slice(0, begin, end)};
}

/// A perceptron with plain SGD.
class Learner {
 public:
  Learner(const TuningProtocol& protocol, const TuningData& data, int64_t repeat, double rate)
      : key(detail::Key{protocol.seed}.fold(repeat)),
        model({.sizes = {data.train.images.size(1), kTuningWidth, data.classes},
               .activation = Activation::kElu}),
        sgd(model->parameters(), rate),
        data_(&data),
        outcome_{.repeat = repeat, .first_rate = rate} {
    draw_uniform_weights();
    model->to(data.train.images.device());
    if (protocol.forward_only()) {
      estimator_.emplace(*model,
                         EstimatorOptions{.population = protocol.population, .seed = key.value});
    }
  }

  [[nodiscard]] optim::GradientFeed feed() {
    return estimator_ ? optim::GradientFeed(*estimator_) : optim::GradientFeed();
  }

  /// The loss on `count` examples, drawn with replacement.
  [[nodiscard]] Objective draw(const Examples& examples, int64_t count, uint64_t seed) const {
    std::vector<int64_t> chosen(count);
    for (int64_t i = 0; i < count; ++i) {
      chosen[i] = static_cast<int64_t>(detail::Key{seed}.fold(i).value % examples.size());
    }
    const auto indices = at::tensor(chosen).to(examples.labels, /*non_blocking=*/true);
    const auto inputs = to_inputs(examples.images.index_select(0, indices));
    const auto labels = examples.labels.index_select(0, indices);
    if (estimator_) {
      // The fused backend, whose ELU coefficient is 1.
      return model->cross_entropy(inputs, labels);
    }
    return [this, inputs, labels] { return at::cross_entropy_loss(logits(inputs), labels); };
  }

  /// Trains at a fixed rate until it has taken `steps` in all.
  void train_until(int64_t steps, const TuningObserver& observer) {
    const detail::TrainingStep training("joint_descent", sgd, feed());
    const detail::Key order = key.fold(detail::Purpose::kBatchOrder);
    while (counts_.gradients < steps) {
      training.take(draw(data_->train, kTuningBatch, order.fold(counts_.gradients).value), counts_);
      observer.on_work(1);
    }
  }

  [[nodiscard]] double validation_loss(int64_t images) const {
    const at::NoGradGuard no_graph;
    const auto examples = slice_of(data_->validation, 0, images);
    return detail::loss_number(
        at::cross_entropy_loss(logits(to_inputs(examples.images)), examples.labels));
  }

  [[nodiscard]] TuningOutcome test(TuningMethod method, double cost) const {
    const at::NoGradGuard no_graph;
    const auto scores = logits(to_inputs(data_->test.images));
    auto outcome = outcome_;
    outcome.method = method;
    outcome.last_rate = sgd.param_groups().front().options().get_lr();
    outcome.elu = elu;
    outcome.cost = cost;
    outcome.validation_loss = validation_loss(data_->validation.size());
    outcome.test_loss = detail::loss_number(at::cross_entropy_loss(scores, data_->test.labels));
    outcome.test_accuracy =
        scores.argmax(1).eq(data_->test.labels).mean(at::kDouble).item<double>();
    return outcome;
  }

  detail::Key key;
  Mlp model;
  torch::optim::SGD sgd;
  double elu = 1;

 private:
  /// Weights and biases from U(-1, 1) / sqrt(inputs), as LibTorch's Linear has them.
  void draw_uniform_weights() {
    const auto weights = model->parameters();
    for (size_t i = 0; i < weights.size(); ++i) {
      const detail::Key source = key.fold(detail::Purpose::kWeights).fold(i);
      std::vector<double> values(weights[i].numel());
      for (size_t j = 0; j < values.size(); ++j) {
        values[j] = (static_cast<double>(source.fold(j).value) * 0x1p-63) - 1;
      }
      const auto inputs = static_cast<double>(model->options().sizes[i / 2]);
      weights[i].detach().copy_(at::tensor(values).view_as(weights[i]).div(std::sqrt(inputs)));
    }
  }

  [[nodiscard]] at::Tensor logits(const at::Tensor& inputs) const {
    const auto& weights = sgd.param_groups().front().params();
    return at::linear(at::elu(at::linear(inputs, weights[0], weights[1]), elu), weights[2],
                      weights[3]);
  }

  const TuningData* data_;
  TuningOutcome outcome_;
  std::optional<Estimator> estimator_;
  optim::Evaluations counts_;
};

TuningOutcome tune_jointly(Learner& learner, const TuningProtocol& protocol, const TuningData& data,
                           const TuningObserver& observer) {
  std::vector<Hyperparameter> others;
  if (!protocol.forward_only()) {
    others.push_back({.name = "elu",
                      .value = 1,
                      .low = kLeastElu,
                      .high = kGreatestElu,
                      .scale = Scale::kLog,
                      .apply = [&](double value) { learner.elu = value; }});
  }
  optim::LookAheadTuner tuner(*learner.model, learner.sgd, Hyperparameters(others),
                              {.budget = static_cast<double>(protocol.budget),
                               .validation_cost = kRoundImages / kImagesPerStep,
                               .back_off = protocol.back_off,
                               .bias = protocol.bias,
                               .seed = learner.key.value},
                              learner.feed());
  std::vector<TuningPoint> trace;
  while (!tuner.finished()) {
    const double before = tuner.cost();
    const auto step = tuner.step(
        [&](uint64_t seed) { return learner.draw(data.train, kTuningBatch, seed); },
        [&](uint64_t seed) { return learner.draw(data.validation, kRoundImages, seed); });
    trace.push_back({.cost = tuner.cost(),
                     .round = step.move != optim::LookAheadMove::kTrain,
                     .loss = step.loss,
                     .rate = tuner.learning_rate(),
                     .elu = learner.elu});
    observer.on_work(tuner.cost() - before);
  }
  auto outcome = learner.test(TuningMethod::kJd, tuner.cost());
  outcome.trace = std::move(trace);
  return outcome;
}

/// Trains each until it has taken `steps`, and returns the best on that many validation `images`.
Learner& best_after(const std::vector<Learner*>& field, int64_t steps, int64_t images,
                    const TuningObserver& observer) {
  std::vector<double> losses;
  for (auto* learner : field) {
    learner->train_until(steps, observer);
    losses.push_back(learner->validation_loss(images));
  }
  return *field[std::ranges::min_element(losses) - losses.begin()];
}

/// A rate takes the same steps in each of these methods, so one run of it serves them all.
void compare_fixed_rates(const TuningProtocol& protocol, const TuningData& data, int64_t repeat,
                         const TuningObserver& observer) {
  std::deque<Learner> learners;
  std::vector<Learner*> field;
  for (const double rate : kGridRates) {
    field.push_back(&learners.emplace_back(protocol, data, repeat, rate));
  }
  const int64_t budget = protocol.budget;
  const int64_t rates = std::ssize(kGridRates);
  const int64_t heat = budget / 5 / rates;
  auto& racer = best_after(field, heat - kChoiceCost, kChoiceImages, observer);
  const int64_t share = budget / rates;
  auto& winner = best_after(field, share - kChoiceCost, kChoiceImages, observer);
  observer.on_outcome(winner.test(TuningMethod::kGrid, static_cast<double>(rates * share)));

  racer.train_until(heat - kChoiceCost + budget - (rates * heat), observer);
  observer.on_outcome(racer.test(TuningMethod::kRace, static_cast<double>(budget)));
  winner.train_until(budget, observer);
  const auto fixed = winner.test(TuningMethod::kFixed, static_cast<double>(budget));
  observer.on_outcome(fixed);

  if (protocol.forward_only()) {
    field = {&winner};
    for (const double factor : kNearbyFactors) {
      field.push_back(&learners.emplace_back(protocol, data, repeat, factor * fixed.first_rate));
    }
    const auto& best = best_after(field, budget, data.validation.size(), observer);
    observer.on_outcome(
        best.test(TuningMethod::kBestFixed, static_cast<double>(std::ssize(field) * budget)));
  }
}

}  // namespace

TuningStudy::TuningStudy(TuningProtocol protocol, const std::filesystem::path& data,
                         c10::Device device)
    : protocol_(std::move(protocol)) {
  const auto loaded = load_dataset(data, device);
  const int64_t size = loaded.train.size();
  if (size < 2) {
    throw std::runtime_error(
        "the data must have at least 2 training images, so that one validates");
  }
  const int64_t split = size * 5 / 6;
  data_ = std::make_shared<TuningData>(TuningData{.train = slice_of(loaded.train, 0, split),
                                                  .validation = slice_of(loaded.train, split, size),
                                                  .test = loaded.test,
                                                  .classes = loaded.classes});
}

TuningDataSet TuningStudy::data_set() const {
  if (data_->train.size() != 50'000) {
    return TuningDataSet::kOther;
  }
  // The sum of the test images' pixels tells them apart, whatever the files are called.
  switch (data_->test.images.sum().item<int64_t>()) {
    case 264'923'200:
      return TuningDataSet::kMnist;
    case 573'469'082:
      return TuningDataSet::kFashionMnist;
    default:
      return TuningDataSet::kOther;
  }
}

double TuningStudy::work() const {
  const size_t fixed_runs = 2 + (protocol_.forward_only() ? kNearbyFactors.size() : 0);
  const size_t runs = protocol_.starts.size() + (protocol_.jd_only ? 0 : fixed_runs);
  return static_cast<double>(runs) * static_cast<double>(protocol_.budget * protocol_.repeats);
}

void TuningStudy::run(int64_t repeat, const TuningObserver& observer) const {
  for (const double start : protocol_.starts) {
    Learner learner(protocol_, *data_, repeat, start);
    observer.on_outcome(tune_jointly(learner, protocol_, *data_, observer));
  }
  if (!protocol_.jd_only) {
    compare_fixed_rates(protocol_, *data_, repeat, observer);
  }
}

}  // namespace fwdgrad::apps
