#include "fwdgrad/trace/loss_runner.h"

#include <ATen/TensorOperators.h>
#include <ATen/functorch/DynamicLayer.h>

#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/trace/audit.h"

namespace fwdgrad::detail {
namespace {

/// The bytes that the audit of a lean step may take for copies of parameters.
constexpr int64_t kLeanAuditBytes = int64_t{1} << 20;

/// No operator shows a hook, or a change in what a hook does, so hooks are looked for this often.
constexpr int64_t kStepsBetweenAudits = 100;

/// Only one thread may run closures at a time, because LibTorch's dual level, its choice of kernels
/// and its global generators all belong to the whole process.
std::recursive_mutex& turns() {
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

LossRunner::LossRunner(const Setting& setting) : setting_(setting) {
  OperatorHook::refuse_nesting(setting.parameters, setting.model);
}

LossRunner::~LossRunner() {
  first_outcome_.keep();
  const bool failed = std::uncaught_exceptions() > exceptions_;
  if (step_ && (setting_.rehearsal || failed)) {
    step_->random_replay.rewind();
  }
  for (size_t i = 0;
       !failed && setting_.restarts != nullptr && i < setting_.restarts->fingerprints.size(); ++i) {
    setting_.model.habits_by_fingerprint[setting_.restarts->fingerprints[i]] =
        setting_.model.habits;
  }
}

void LossRunner::start() {
  open_step();
  const bool was_stopped = setting_.restarts != nullptr && setting_.restarts->met_write;
  const bool checks_now = must_repeat();
  if (was_stopped || setting_.model.habits.writes_weights || checks_now) {
    const bool wrote = run_ahead();
    // Under ES, it may have been a perturbation that led to the write.
    TORCH_CHECK_VALUE(!was_stopped || setting_.takes_differences || wrote,
                      "fwdgrad::Estimator: the loss wrote to a trainable parameter in one call, "
                      "and not in the next, so that write was not made. Initialise parameters "
                      "outside the closure.");
  }
  if (checks_now) {
    check_carried_state();
  } else {
    repeats_.reset();
  }
}

void LossRunner::open_step() {
  if (!step_) {
    turn_ = std::unique_lock(turns());
    step_ = std::make_unique<StepState>(setting_.parameters, setting_.model);
    step_->allows_dual_views = !uses_stand_ins() && !setting_.takes_differences;
    step_->needs_full_precision = setting_.takes_differences;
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
    step_->padding = {};
  }
  const Closure plain = plain_run();
  const RepeatCheck& check = repeats_.emplace(plain, std::move(with_writes));
  setting_.model.habits.writes_weights = wrote && tried_weights_;
  if (!setting_.model.habits.writes_weights) {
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

void LossRunner::audit() {
  LossHabits& habits = setting_.model.habits;
  undo_run();
  const bool is_due = ++setting_.model.steps_since_audit >= kStepsBetweenAudits;
  if ((habits.audited && !is_due) ||
      (ran_once_unperturbed() && step_->provenance.anything_kept())) {
    return;
  }
  const at::NoGradGuard no_graph;
  const Audit audit{.run = [this](const Prepare& prepare) { return run(setting_.loss, prepare); },
                    .step = *step_,
                    .room = setting_.lean ? kLeanAuditBytes : std::numeric_limits<int64_t>::max()};
  audit.refuse_gradient_hooks();
  setting_.model.steps_since_audit = 0;
  if (habits.audited) {
    return;
  }
  habits.reads_unseen = audit.finds_unseen_reads(/*also_read=*/uses_stand_ins());
  TORCH_CHECK_VALUE(
      !habits.reads_unseen || !(setting_.on_activations || (setting_.lean && setting_.batched)),
      "fwdgrad::Estimator: the loss reads a parameter on another thread or through its memory, "
      "where this method cannot perturb it. Run the whole model on the closure's thread, or use "
      "Perturb::kWeights and set `batched` false.");
  if (!habits.reads_unseen && setting_.takes_differences) {
    audit.refuse_earlier_pointers();
  }
  habits.audited = true;
  if (habits.reads_unseen && setting_.batched) {
    start_again();
  }
}

void LossRunner::commit(const at::Tensor& slopes, double span, const Prepare& last) {
  if (finished_runs_ == 0) {
    return;
  }
  undo_run();
  if (!setting_.rehearsal) {
    check_carried_state();
  }
  if (!repeats_ && must_repeat()) {
    repeats_.emplace(plain_run(), run(setting_.loss));
  }
  if (repeats_ && must_repeat()) {
    setting_.takes_differences ? repeats_->refuse_if_swamping(slopes * span)
                               : repeats_->refuse_other_batches();
    setting_.model.habits.repeats = true;
  }
  audit();
  if (!setting_.rehearsal &&
      (last || stateful_ || (!ran_once_unperturbed() && step_->provenance.anything_kept()))) {
    weights_journal_.undo();
    weight_writes_ = WeightWrites::kMadeForRun;
    do {
      attempt(setting_.loss, last);
    } while (check_carried_state());
    step_->provenance.refuse_kept_batches(setting_.model.collect_garbage);
    journal_.keep();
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
  if (setting_.model.habits.learns_of_graph(error.what())) {
    return true;
  }
  TORCH_CHECK(
      !LossHabits::misses_graph(error.what()),
      "fwdgrad::Estimator: the closure needs a backward graph to the parameters, but none is "
      "recorded. It "
      "must only return the loss, and not call backward or register a hook. LibTorch says: ",
      error.what());
  // A cache that only the first run enlarged makes the second fail before it can show that.
  return dynamic_cast<const c10::Error*>(&error) != nullptr &&
         !at::functorch::maybeCurrentDynamicLayer() && first_outcome_.undo_shapes();
}

at::Tensor LossRunner::run_once(const Closure& closure, const Prepare& prepare) {
  const at::Device device = setting_.parameters.front().device();
  open_step();
  undo_run();
  const OwnArithmetic::Pause callers_precision(/*tf32=*/!setting_.takes_differences);
  Interposer interposer(*step_, write_policy());
  for (const Prepare* set_up : {&std::as_const(setting_).prepare, &prepare}) {
    if (*set_up) {
      (*set_up)(interposer);
    }
  }
  for (Tap* tap : interposer.taps) {
    tap->start();
  }
  const at::Tensor returned = closure();
  for (Tap* tap : interposer.taps) {
    tap->finish();
  }
  interposer.end_closures_graph();
  step_->random_replay.finish_run();
  setting_.model.met_16_bits |= interposer.fingerprint().met_16_bits();
  recognise(interposer.fingerprint().value());
  stateful_ |= interposer.writes().held_back();
  tried_weights_ = interposer.writes().tried_weights();
  if (++finished_runs_ == 1) {
    interposer.note_outcome_in(first_outcome_);
  } else {
    first_outcome_.forget(interposer.writes().written());
  }
  TORCH_CHECK_VALUE(returned.defined(), "fwdgrad::Estimator: the loss is an undefined tensor.");
  // A copy, as the closure may return a parameter, or a tensor that it overwrites on the next run.
  // A reward may come from the CPU, whatever the parameters' device, and may be a count.
  const auto dtype =
      returned.is_floating_point() || returned.is_complex() ? returned.scalar_type() : at::kDouble;
  auto loss = returned.device() == device && returned.scalar_type() == dtype
                  ? returned.clone()
                  : returned.to(device, dtype);
  step_->provenance.forget(Unwrapped(loss));
  return loss;
}

void LossRunner::recognise(uint64_t operators) {
  if (setting_.restarts == nullptr) {
    return;
  }
  Model& model = setting_.model;
  uint64_t fingerprint = c10::get_hash(operators, model.mode);
  for (const auto& parameter : setting_.parameters) {
    fingerprint = c10::hash_combine(fingerprint, c10::get_hash(parameter.unsafeGetTensorImpl()));
  }
  auto& seen = setting_.restarts->fingerprints;
  if (std::ranges::find(seen, fingerprint) != seen.end()) {
    return;
  }
  seen.push_back(fingerprint);
  if (seen.size() > 1) {
    return;
  }
  const auto found = model.habits_by_fingerprint.find(fingerprint);
  const LossHabits own = found != model.habits_by_fingerprint.end() ? found->second : LossHabits();
  if (assumed_.reads_unseen != own.reads_unseen || (assumed_.needs_graph && !own.needs_graph)) {
    model.habits = own;
    start_again();
  }
  model.habits.audited = own.audited;
  model.habits.repeats = own.repeats;
}

void LossRunner::start_again() const {
  if (setting_.restarts != nullptr) {
    setting_.restarts->wanted = true;
  }
  // Not a c10::Error, which would only make the step loop over its members.
  throw std::invalid_argument("fwdgrad::Estimator: the step must start again.");
}

WritePolicy LossRunner::write_policy() {
  using enum WeightWrites;
  Journal* lasting = weight_writes_ == kMadeForStep ? &weights_journal_ : nullptr;
  WritePolicy policy{.journal = journal_,
                     .weights_journal = weight_writes_ == kMadeForRun ? &journal_ : lasting};
  if (weight_writes_ == kUnexpected && setting_.restarts != nullptr) {
    policy.stop_write = [this] {
      setting_.restarts->met_write = true;
      start_again();
    };
  }
  return policy;
}

bool LossRunner::check_carried_state() {
  if (!step_->provenance.carried_over() || !checks_repeats() ||
      std::exchange(checked_carried_state_, true)) {
    return false;
  }
  (repeats_ ? *repeats_ : RepeatCheck(plain_run(), run(setting_.loss))).refuse_carried_state();
  return true;
}

}  // namespace fwdgrad::detail
