// Runs a closure many times as if it ran once.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/trace/interposer.h"
#include "fwdgrad/trace/repeat_check.h"

namespace fwdgrad::detail {

/// What a step keeps if it has to start again, because it assumed other habits than the loss has.
struct StepRestarts {
  /// Whether the exception that ended the step asks for a new start.
  bool wanted = false;
  /// Whether a run has met a write to a parameter. Later runners expect such writes.
  bool met_write = false;
  /// Those of the step's runs so far. One closure may have several, since a model may call other
  /// operators in its first run, or in a batched one.
  std::vector<uint64_t> fingerprints;
};

/// Serves one step. Every run finds the same tensors and the same random numbers, so all members of
/// the population share one dropout mask. From its start or its first run until it is
/// destroyed, runners on other threads wait.
class LossRunner {
 public:
  struct Setting {
    const Closure& loss;
    /// Those that are trainable.
    at::TensorList parameters;
    Model& model;
    /// Whether slopes are finite differences of the loss.
    bool takes_differences = false;
    /// Whether the step perturbs layers' outputs, and not the weights.
    bool on_activations = false;
    /// Whether the step has no room for a copy of the parameters.
    bool lean = false;
    bool accepts_noise = false;
    /// Whether the options allow batching.
    bool batched = true;
    /// Whether the step must leave everything as it found it, the global generators included.
    bool rehearsal = false;
    /// If it is null, the step cannot start again, and the model's habits are taken as they are.
    StepRestarts* restarts = nullptr;
    /// If it is set, it sets up every run before the run's own `prepare` does.
    std::function<void(Interposer&)> prepare{};
  };

  explicit LossRunner(const Setting& setting);
  ~LossRunner();

  /// Call it before the parameters' values are read. If the loss writes to them before it reads
  /// them, as a clamp does, they take those writes now, and later runs leave the writes out. So the
  /// slopes are those at the new weights, as in backprop.
  void start();

  /// Runs `closure` under an interposer that `prepare` has set up, and undoes what it changed. With
  /// gradients on, that waits until the next run, so that a backward pass can come first.
  at::Tensor run(const Closure& closure, const std::function<void(Interposer&)>& prepare = {});

  /// After a run: audits a closure whose fingerprint is new. It may make the step start again.
  void audit();

  /// Ends the step, which measured these `slopes` over the distance `span`. If the runs changed or
  /// kept anything, one more leaves it as a plain forward pass does. Throws if the loss does not
  /// repeat well enough. If `last` is given, there is such a run in any case, and `last` sets it
  /// up.
  void commit(const at::Tensor& slopes, double span,
              const std::function<void(Interposer&)>& last = {});

  [[nodiscard]] Model& model() const { return setting_.model; }
  /// As in `Provenance`. Call these after `start`.
  [[nodiscard]] const Footprint& footprint() const { return step_->provenance.footprint(); }
  void limit_footprint(std::optional<Footprint> limit) {
    limited_ |= limit.has_value();
    step_->provenance.limit_footprint(limit);
  }

  /// After `commit`: whether the step's runs have shown that the loss ignores a parameter.
  [[nodiscard]] bool ignores(size_t place) const {
    const LossHabits& habits = setting_.model.habits;
    return step_ && !step_->was_read[place] && habits.audited && !habits.reads_unseen;
  }

  /// The rows that the loss has only ever read as padding.
  [[nodiscard]] PaddingRows padding() const { return step_ ? step_->padding : PaddingRows(); }

 private:
  using Prepare = std::function<void(Interposer&)>;

  /// What a run does about the loss's writes to trainable parameters.
  enum class WeightWrites : uint8_t {
    /// It stops at the first, so that the step can start again.
    kUnexpected,
    /// It makes them, and they stand until the step ends.
    kMadeForStep,
    kLeftOut,
    /// It makes them, and they are undone with its other writes.
    kMadeForRun,
  };

  /// Waits for the runners of other threads, and makes the state that the step's runs share.
  void open_step();
  /// Runs the loss twice, to find out what its writes to parameters need, and whether it repeats.
  /// Returns whether it wrote to any.
  bool run_ahead();
  /// Leaves its changes in the journals.
  at::Tensor attempt(const Closure& closure, const Prepare& prepare = {});
  /// Undoes a run that threw `error`, and returns whether another may succeed.
  bool recovers_from(const std::exception& error);
  at::Tensor run_once(const Closure& closure, const Prepare& prepare);
  /// Notes a run's fingerprint. If that is the step's first, the model takes the habits that belong
  /// to it.
  void recognise(uint64_t operators);
  [[noreturn]] void start_again() const;
  [[nodiscard]] WritePolicy write_policy();
  [[nodiscard]] Closure plain_run() {
    return [this] { return run(setting_.loss); };
  }
  [[nodiscard]] bool uses_stand_ins() const { return setting_.batched || setting_.on_activations; }
  [[nodiscard]] bool must_repeat() const {
    return (setting_.takes_differences || setting_.on_activations) &&
           !setting_.model.habits.repeats && checks_repeats();
  }
  void undo_run() { stateful_ |= journal_.undo(); }
  [[nodiscard]] bool checks_repeats() const {
    return !setting_.accepts_noise && !setting_.rehearsal;
  }
  /// Whether the step has been a single run of FG. That hands out unperturbed values, and may have
  /// assigned the closure's state, so no other run may follow if the closure has kept anything.
  [[nodiscard]] bool ran_once_unperturbed() const {
    return !setting_.takes_differences && finished_runs_ == 1 && !limited_;
  }

  /// Throws if a run has read what an earlier one made, and that changes the loss. Returns whether
  /// it ran the loss to find out, which it does once at most.
  bool check_carried_state();

  Setting setting_;
  int exceptions_ = std::uncaught_exceptions();
  std::unique_lock<std::recursive_mutex> turn_;
  /// The habits with which the step began.
  LossHabits assumed_ = setting_.model.habits;
  std::unique_ptr<StepState> step_;
  std::optional<RepeatCheck> repeats_;
  /// Of the writes that stand for the step, and of the latest run's others.
  Journal weights_journal_;
  Journal journal_;
  /// How the first run left the tensors that it wrote to. If the second does not write to one, the
  /// closure was initialising it, and that write must be made again.
  Journal first_outcome_;
  WeightWrites weight_writes_ = WeightWrites::kUnexpected;
  int64_t finished_runs_ = 0;
  /// Whether the latest run tried to write to a parameter.
  bool tried_weights_ = false;
  /// Whether a run has been kept from changing something.
  bool stateful_ = false;
  /// Whether a limit has taken the place of a plain run that would have measured the footprint.
  bool limited_ = false;
  bool checked_carried_state_ = false;
};

}  // namespace fwdgrad::detail
