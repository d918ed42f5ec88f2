#include "fwdgrad/backends/torch/loss_runner.h"

#include <ATen/TensorOperators.h>
#include <ATen/functorch/DynamicLayer.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "fwdgrad/core/own_arithmetic.h"

namespace fwdgrad::detail {
namespace {

/// Only one thread may run closures at a time, because LibTorch's dual level, its choice of kernels
/// and its global generators all belong to the whole process.
std::recursive_mutex& turns() {
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

LossRunner::LossRunner(const Setting& setting) : setting_(setting) {
  Interposer::refuse_nesting(setting.parameters);
}

LossRunner::~LossRunner() {
  first_outcome_.keep();
  if (generators_ && (setting_.rehearsal || std::uncaught_exceptions() > exceptions_)) {
    generators_->restore();
  }
}

void LossRunner::start() {
  open_step();
  Model& model = setting_.model;
  const bool was_stopped = std::exchange(model.write_was_stopped, false);
  const bool must_repeat = setting_.span > 0 && !model.loss_repeats && checks_repeats();
  if (was_stopped || model.loss_writes_weights || must_repeat) {
    const bool wrote = run_ahead();
    // Under ES, it may have been a perturbation that led to the write.
    TORCH_CHECK_VALUE(!was_stopped || setting_.span > 0 || wrote,
                      "fwdgrad::Estimator: the loss wrote to a trainable parameter in one call, "
                      "and not in the next, so that write was not made. Initialise parameters "
                      "outside the closure.");
  }
  if (must_repeat) {
    check_carried_state();
  } else {
    repeats_.reset();
  }
}

void LossRunner::open_step() {
  if (!step_) {
    turn_ = std::unique_lock(turns());
    step_ = std::make_unique<StepState>(setting_.parameters, setting_.model);
    step_->allows_dual_views = !setting_.batched;
    step_->needs_full_precision = setting_.span > 0;
  }
}

bool LossRunner::run_ahead() {
  const at::NoGradGuard no_graph;
  weight_writes_ = WeightWrites::kMadeForStep;
  auto with_writes = run(setting_.loss);
  weight_writes_ = WeightWrites::kLeftOut;
  const bool wrote = weights_journal_.has_tensors();
  if (wrote) {
    stateful_ = true;
    step_->weights = WeightMemory(setting_.parameters);
    step_->padding = PaddingRows(setting_.parameters.size());
  }
  const Closure plain = [this] { return run(setting_.loss); };
  const RepeatCheck& check = repeats_.emplace(plain, std::move(with_writes));
  setting_.model.loss_writes_weights = wrote && tried_weights_;
  if (!setting_.model.loss_writes_weights) {
    weights_journal_.keep();  // If there were any writes, they initialised the weights.
  } else if (check.differs()) {
    // The loss read a weight before its last write, so every run must make the writes itself.
    weight_writes_ = WeightWrites::kMadeForRun;
    weights_journal_.undo();
    step_->weights = WeightMemory(setting_.parameters);
    repeats_.emplace(plain, plain());
  }
  return wrote;
}

at::Tensor LossRunner::run(const Closure& closure, const Prepare& prepare) {
  auto loss = attempt(closure, prepare);
  if (!at::GradMode::is_enabled()) {
    undo_run();
  }
  return loss;
}

void LossRunner::commit(const at::Tensor& slopes, const Prepare& last) {
  if (!generators_ || setting_.rehearsal) {
    return;
  }
  undo_run();
  check_carried_state();
  if (repeats_) {
    repeats_->refuse_if_swamping(slopes * setting_.span);
    setting_.model.loss_repeats = true;
  }
  // A single run of FG hands out unperturbed values, and may have assigned the closure's state.
  const bool single_plain_value = setting_.span == 0 && finished_runs_ == 1 && !limited_;
  if (last || stateful_ || (!single_plain_value && step_->provenance.anything_kept())) {
    weights_journal_.undo();
    weight_writes_ = WeightWrites::kMadeForRun;
    do {
      attempt(setting_.loss, last);
    } while (check_carried_state());
    step_->provenance.refuse_kept_batches(setting_.model.collect_garbage);
    journal_.keep();
  }
}

void LossRunner::clear_padding_rows(at::TensorList gradients) const {
  for (size_t place = 0; place < gradients.size(); ++place) {
    if (const auto row = padding_row(place)) {
      gradients[place][*row].zero_();
    }
  }
}

at::Tensor LossRunner::attempt(const Closure& closure, const Prepare& prepare) {
  // Each reason to go round again can arise only once.
  while (true) {
    try {
      auto loss = run_once(closure, prepare);
      if (finished_runs_ != 2 || !first_outcome_.has_tensors()) {
        return loss;
      }
      undo_run();
      first_outcome_.undo();
    } catch (const std::exception& error) {
      if (!recovers_from(error)) {
        throw;
      }
    }
  }
}

bool LossRunner::recovers_from(const std::exception& error) {
  undo_run();
  if (weight_writes_ == WeightWrites::kMadeForStep) {
    weights_journal_.undo();
  }
  if (setting_.model.learns_of_graph(error.what())) {
    return true;
  }
  TORCH_CHECK(!Model::misses_graph(error.what()),
              "fwdgrad::Estimator: the closure needs a backward graph, but none is recorded. It "
              "must only return the loss, and not call backward. To differentiate something inside "
              "it, first turn gradients on with torch::AutoGradMode. LibTorch says: ",
              error.what());
  // A cache that only the first run enlarged makes the second fail before it can show that.
  return dynamic_cast<const c10::Error*>(&error) != nullptr &&
         !at::functorch::maybeCurrentDynamicLayer() && first_outcome_.undo_shapes();
}

at::Tensor LossRunner::run_once(const Closure& closure, const Prepare& prepare) {
  const at::Device device = setting_.parameters.front().device();
  open_step();
  undo_run();
  if (generators_) {
    generators_->restore();
  } else {
    generators_ = GeneratorStates({device});
  }
  if (setting_.model.note_attributes) {
    journal_.note(setting_.model.note_attributes());
  }
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  const OwnArithmetic::Pause callers_precision(/*tf32=*/setting_.span == 0);
  Interposer interposer(*step_, write_policy());
  if (prepare) {
    prepare(interposer);
  }
  for (Tap* tap : interposer.taps) {
    tap->start();
  }
  const at::Tensor returned = closure();
  for (Tap* tap : interposer.taps) {
    tap->finish();
  }
  stateful_ |= interposer.writes().held_back();
  tried_weights_ = interposer.writes().tried_weights();
  if (++finished_runs_ == 1) {
    interposer.note_outcome_in(first_outcome_);
  } else {
    first_outcome_.forget(interposer.writes().written());
  }
  TORCH_CHECK_VALUE(returned.defined(), "fwdgrad::Estimator: the loss is an undefined tensor.");
  // A copy, as the closure may return a parameter, or a tensor that it overwrites on the next run.
  // A reward may come from the CPU, whatever the parameters' device.
  auto loss = returned.device() == device ? returned.clone() : returned.to(device);
  step_->provenance.forget(Unwrapped(loss));
  return loss;
}

WritePolicy LossRunner::write_policy() {
  using enum WeightWrites;
  Journal* lasting = weight_writes_ == kMadeForStep ? &weights_journal_ : nullptr;
  return {
      .journal = journal_,
      .weights_journal = weight_writes_ == kMadeForRun ? &journal_ : lasting,
      .stopped_write = weight_writes_ == kUnexpected ? &setting_.model.write_was_stopped : nullptr};
}

bool LossRunner::check_carried_state() {
  if (!step_->provenance.carried_over() || !checks_repeats() ||
      std::exchange(checked_carried_state_, true)) {
    return false;
  }
  const Closure plain = [this] { return run(setting_.loss); };
  (repeats_ ? *repeats_ : RepeatCheck(plain, plain())).refuse_carried_state();
  return true;
}

at::Tensor Probed::operator()(at::TensorList stand_ins) const {
  return with([&](Interposer& interposer) {
    for (size_t i = 0; i < stand_ins.size(); ++i) {
      interposer.probe(tensors[i], [&stand_in = stand_ins[i]] { return stand_in; });
    }
  });
}

at::Tensor Probed::with(const std::function<void(Interposer&)>& prepare) const {
  const auto loss = runner.run(closure, [&](Interposer& interposer) {
    if (tap != nullptr) {
      interposer.taps.push_back(tap);
    }
    prepare(interposer);
  });
  TORCH_CHECK_VALUE(!shape.empty() || loss.numel() == 1,
                    "fwdgrad::Estimator: the loss must be a scalar, but has shape ", loss.sizes(),
                    ". Take its mean or its sum, or set problem_dims for independent problems.");
  TORCH_CHECK_VALUE(shape.empty() || loss.sizes() == shape,
                    "fwdgrad::Estimator: there must be a loss for each problem, of shape ",
                    at::IntArrayRef(shape), ", but it has shape ", loss.sizes(), ".");
  return loss.reshape(shape);
}

}  // namespace fwdgrad::detail
