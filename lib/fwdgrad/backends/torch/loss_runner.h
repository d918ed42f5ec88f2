// Runs a closure many times as if it ran once.
#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "fwdgrad/backends/torch/interposer.h"
#include "fwdgrad/backends/torch/repeat_check.h"
#include "fwdgrad/core/generator_states.h"
#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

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
    /// The distance over which slopes are finite differences of the loss, or 0 if they are exact.
    double span = 0;
    bool accepts_noise = false;
    /// Whether the options allow batching.
    bool batched = true;
    /// Whether the step must leave everything as it found it, the global generators included.
    bool rehearsal = false;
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

  /// Ends the step, which measured these `slopes`. If the runs changed or kept anything, one more
  /// leaves it as a plain forward pass does. Throws if the loss does not repeat well enough.
  /// If `last` is given, there is such a run in any case, and `last` sets it up.
  void commit(const at::Tensor& slopes, const std::function<void(Interposer&)>& last = {});

  [[nodiscard]] Model& model() const { return setting_.model; }
  /// As in `Provenance`. Call these after `start`.
  [[nodiscard]] const Footprint& footprint() const { return step_->provenance.footprint(); }
  void limit_footprint(std::optional<Footprint> limit) {
    limited_ |= limit.has_value();
    step_->provenance.limit_footprint(limit);
  }

  /// The row of the parameter in `place` that the loss has only ever read as padding.
  [[nodiscard]] std::optional<int64_t> padding_row(size_t place) const {
    return step_ ? step_->padding.row_of(place) : std::nullopt;
  }
  /// Sets those rows of `gradients` to zero.
  void clear_padding_rows(at::TensorList gradients) const;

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
  [[nodiscard]] WritePolicy write_policy();
  void undo_run() { stateful_ |= journal_.undo(); }
  [[nodiscard]] bool checks_repeats() const {
    return !setting_.accepts_noise && !setting_.rehearsal;
  }
  /// Throws if a run has read what an earlier one made, and that changes the loss. Returns whether
  /// it ran the loss to find out, which it does once at most.
  bool check_carried_state();

  Setting setting_;
  int exceptions_ = std::uncaught_exceptions();
  std::unique_lock<std::recursive_mutex> turn_;
  /// As the first run found them.
  std::optional<GeneratorStates> generators_;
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

/// Returns `step()`. If a run in it was stopped at a write to a parameter, the step is taken again.
template <typename Step>
auto minding_weight_writes(const Model& model, const Step& step) {
  try {
    return step();
  } catch (const std::exception&) {
    if (!model.write_was_stopped) {
      throw;
    }
  }
  return step();
}

/// Some tensors, and a closure that depends on them.
struct Probed {
  LossRunner& runner;
  Closure closure;
  at::TensorList tensors{};
  /// The shape of what the closure returns. If it is empty, any one value will do.
  std::vector<int64_t> shape{};
  Tap* tap = nullptr;

  /// Runs the closure with each of `tensors` replaced by its stand-in, if any are given.
  at::Tensor operator()(at::TensorList stand_ins = {}) const;
  at::Tensor with(const std::function<void(Interposer&)>& prepare) const;
};

}  // namespace fwdgrad::detail
