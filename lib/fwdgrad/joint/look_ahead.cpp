#include "fwdgrad/joint/look_ahead.h"

#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/joint/checkpoint.h"

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kTunerName = "fwdgrad::optim::LookAheadTuner";

double round_cost(const LookAheadOptions& options) {
  return 3 * (static_cast<double>(options.look_ahead_steps) + options.validation_cost);
}

LookAheadOptions checked_schedule(LookAheadOptions options, const GradientFeed& feed) {
  const auto usual = LookAheadBoldness::of(feed.is_estimator());
  const double back_off = options.back_off.emplace(options.back_off.value_or(usual.back_off));
  const double bias = options.bias.emplace(options.bias.value_or(usual.bias));
  using Named = std::initializer_list<std::pair<const char*, double>>;
  const auto coarse = static_cast<double>(options.coarse_rounds);
  const auto fine = static_cast<double>(options.fine_rounds);
  for (const auto& [option, value] : Named{{"budget", options.budget},
                                           {"look_ahead_steps", options.look_ahead_steps},
                                           {"min_learning_rate", options.min_learning_rate},
                                           {"max_learning_rate", options.max_learning_rate},
                                           {"coarse_radius", options.coarse_radius},
                                           {"fine_radius", options.fine_radius},
                                           {"back_off", back_off},
                                           {"radius", options.radius}}) {
    detail::check_positive(kTunerName, option, value);
  }
  for (const auto& [option, value] : Named{{"validation_cost", options.validation_cost},
                                           {"spread", options.spread},
                                           {"coarse_rounds", coarse},
                                           {"fine_rounds", fine},
                                           {"bias", bias}}) {
    TORCH_CHECK_VALUE(std::isfinite(value) && value >= 0, kTunerName, ": ", option,
                      " must be finite and not negative, but is ", value, ".");
  }
  detail::check_train_probability(kTunerName, options.train_probability);
  const double least = ((coarse + fine) * round_cost(options)) + 1;
  TORCH_CHECK_VALUE(options.budget >= least, kTunerName,
                    ": budget must cover the warm-up and one step, which cost ", least, ", but is ",
                    options.budget, ".");
  return options;
}

}  // namespace

struct LookAheadTuner::Setting {
  double rate = 0;
  std::vector<double> others{};
};

struct LookAheadTuner::Round {
  LookAheadMove move = LookAheadMove::kWarmUp;
  double radius = 0;
  double bias = 0;
};

LookAheadTuner::LookAheadTuner(torch::nn::Module& module, torch::optim::Optimizer& optimizer,
                               const Hyperparameters& others, const LookAheadOptions& options,
                               GradientFeed feed)
    : options_(checked_schedule(options, feed)),
      module_(&module),
      training_(kTunerName, optimizer, std::move(feed)),
      others_(others),
      tally_{.seed = options.seed} {
  TORCH_CHECK_VALUE(!detail::parameters_of(optimizer).empty(), kTunerName,
                    ": the optimiser has no parameters.");
  rate_ = optimizer.param_groups().front().options().get_lr();
  TORCH_CHECK_VALUE(rate_ >= options.min_learning_rate && rate_ <= options.max_learning_rate,
                    kTunerName, ": the optimiser's rate must be from min_learning_rate, ",
                    options.min_learning_rate, ", to max_learning_rate, ",
                    options.max_learning_rate, ", but is ", rate_, ".");
  for (const auto& group : optimizer.param_groups()) {
    shares_.push_back(group.options().get_lr() / rate_);
  }
}

LookAheadStep LookAheadTuner::step(const DrawBatch& training, const DrawBatch& validation) {
  TORCH_CHECK_VALUE(training && validation, kTunerName, ": step needs two sources of batches.");
  TORCH_CHECK_VALUE(!finished(), kTunerName, ": the budget of ", options_.budget,
                    " is spent. Stop when finished() is true.");
  TORCH_CHECK_VALUE(training_.optimizer().param_groups().size() == shares_.size(), kTunerName,
                    ": no parameter group can be added after construction.");

  const int64_t warm_up_left = options_.coarse_rounds + options_.fine_rounds - tally_.iterations;
  LookAheadStep result;
  if (warm_up_left > 0) {
    const bool fine = warm_up_left <= options_.fine_rounds;
    result = tune({.radius = fine ? options_.fine_radius : options_.coarse_radius}, training,
                  validation);
    if (warm_up_left == 1) {
      set_rate(rate_ * options_.back_off.value_or(1));
    }
  } else if (tally_.toss(options_.train_probability) ||
             cost_ + round_cost(options_) > options_.budget) {
    result = train(training);
  } else {
    result = tune({.move = LookAheadMove::kTune,
                   .radius = options_.radius,
                   .bias = options_.bias.value_or(0) * (1 - (cost_ / options_.budget))},
                  training, validation);
  }
  cost_ += result.move == LookAheadMove::kTrain ? 1 : round_cost(options_);
  ++tally_.iterations;
  return result;
}

LookAheadStep LookAheadTuner::train(const DrawBatch& training) {
  // One batch with a NaN would spoil running statistics, and with them every later validation.
  const detail::TensorCopies buffers(detail::distinct(module_->buffers()));
  const double loss = training_.take(training(tally_.seed_number(0)), tally_.evaluations);
  if (loss == detail::kFailedLoss) {
    buffers.restore();
  }
  return {.move = LookAheadMove::kTrain, .loss = loss};
}

LookAheadStep LookAheadTuner::tune(const Round& round, const DrawBatch& training,
                                   const DrawBatch& validation) {
  std::vector<Objective> batches;
  for (int64_t i = 0; i < options_.look_ahead_steps; ++i) {
    batches.push_back(training(tally_.seed_number(i)));
  }
  const auto held_out = validation(tally_.seed_number(batches.size()));
  const auto survives = [&](const Objective& batch) {
    return training_.take(batch, tally_.evaluations) != detail::kFailedLoss;
  };

  const auto settings = candidates(round.radius);
  const auto tensors = all_tensors();
  const detail::Checkpoint start(tensors, training_);
  // If no candidate survives, the rate falls and all else stays.
  Setting winner{.rate = rate_ * std::exp(-round.radius), .others = settings.front().others};
  std::optional<detail::Checkpoint> kept;
  double best_score = detail::kFailedLoss;
  double best_loss = detail::kFailedLoss;
  try {
    for (const auto& setting : settings) {
      // The first time, this shows that the optimiser can be restored before anything moves.
      start.restore();
      adopt(setting);
      if (!std::ranges::all_of(batches, survives)) {
        continue;
      }
      // Taken now, so that validation data cannot reach a buffer that is kept.
      auto trained = round.move == LookAheadMove::kTune
                         ? std::make_optional<detail::Checkpoint>(tensors, training_)
                         : std::nullopt;
      const double loss = validate(held_out);
      const double score = std::log(std::max(loss, std::numeric_limits<double>::min())) -
                           (round.bias * std::log(setting.rate));
      if (score < best_score) {
        best_score = score;
        best_loss = loss;
        winner = setting;
        kept = std::move(trained);
      }
    }
  } catch (...) {
    start.restore();
    adopt(settings.front());
    throw;
  }
  (kept ? *kept : start).restore();
  adopt(winner);
  return {.move = round.move, .loss = best_loss};
}

std::vector<LookAheadTuner::Setting> LookAheadTuner::candidates(double radius) const {
  Setting present{.rate = rate_, .others = std::vector<double>(others_.size())};
  others_.read(present.others);
  std::vector<float> normals(others_.size());
  tally_.draw_normals(0, normals);

  std::vector settings{present};
  for (const double sign : {1, -1}) {
    Setting moved{.rate = bounded(rate_ * std::exp(sign * radius)), .others = present.others};
    for (size_t i = 0; i < normals.size(); ++i) {
      moved.others[i] += sign * options_.spread * normals[i];
    }
    others_.clamp(moved.others);
    settings.push_back(std::move(moved));
  }
  return settings;
}

double LookAheadTuner::validate(const Objective& objective) {
  // Setting a module's mode sets its children's, so parents come first.
  std::vector<std::pair<torch::nn::Module*, bool>> modes{{module_, module_->is_training()}};
  for (const auto& part : module_->modules(/*include_self=*/false)) {
    modes.emplace_back(part.get(), part->is_training());
  }
  const auto restore_modes = c10::make_scope_exit([&] {
    for (const auto& [part, was_training] : modes) {
      part->train(was_training);
    }
  });
  module_->eval();
  const double loss = tally_.value_of(objective);
  TORCH_CHECK_VALUE(loss >= 0, kTunerName,
                    ": the validation loss is scored by its logarithm, so must not be negative, "
                    "but is ",
                    loss, ". Return its exponential instead.");
  return loss;
}

void LookAheadTuner::adopt(const Setting& setting) {
  set_rate(setting.rate);
  others_.write(setting.others);
}

void LookAheadTuner::set_rate(double rate) {
  rate_ = bounded(rate);
  for (size_t i = 0; i < shares_.size(); ++i) {
    training_.optimizer().param_groups().at(i).options().set_lr(rate_ * shares_[i]);
  }
}

double LookAheadTuner::bounded(double rate) const {
  return std::clamp(rate, options_.min_learning_rate, options_.max_learning_rate);
}

std::vector<at::Tensor> LookAheadTuner::all_tensors() const {
  auto tensors = detail::parameters_of(training_.optimizer());
  std::ranges::copy(module_->parameters(), std::back_inserter(tensors));
  std::ranges::copy(module_->buffers(), std::back_inserter(tensors));
  return detail::distinct(tensors);
}

ArchiveHeader LookAheadTuner::header() const {
  return {.name = kTunerName, .shapes = describe_shapes(all_tensors()) + others_.describe()};
}

void LookAheadTuner::save(torch::serialize::OutputArchive& archive) const {
  header().write(archive);
  training_.save(archive);
  tally_.save(archive);
  others_.save(archive);
  archive.write("cost", c10::IValue(cost_));
  archive.write("learning_rate", c10::IValue(rate_));
  archive.write("shares", c10::IValue(shares_));
}

void LookAheadTuner::load(torch::serialize::InputArchive& archive) {
  header().check(archive);
  training_.load(archive);
  tally_.load(archive);
  others_.load(archive);
  c10::IValue value;
  archive.read("cost", value);
  cost_ = value.toDouble();
  archive.read("shares", value);
  shares_ = value.toDoubleVector();
  archive.read("learning_rate", value);
  set_rate(value.toDouble());
}

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const LookAheadTuner& tuner) {
  tuner.save(archive);
  return archive;
}

torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           LookAheadTuner& tuner) {
  tuner.load(archive);
  return archive;
}

}  // namespace fwdgrad::optim
