// Lets a closure run on stand-ins for its module's tensors, without touching the module.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/AutogradState.h>

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fwdgrad/operators/embedding_rows.h"
#include "fwdgrad/operators/random_order.h"
#include "fwdgrad/operators/random_replay.h"
#include "fwdgrad/trace/fingerprint.h"
#include "fwdgrad/trace/model.h"
#include "fwdgrad/trace/operator_hook.h"
#include "fwdgrad/trace/script.h"
#include "fwdgrad/trace/shortcuts.h"
#include "fwdgrad/trace/tap.h"
#include "fwdgrad/trace/write_guard.h"

namespace fwdgrad::detail {

/// What the runs of one step share.
struct StepState {
  StepState(at::TensorList parameters, const Model& owner);

  const Model& model;
  WeightMemory weights;
  /// For each parameter, whether an operator has read it.
  std::vector<bool> was_read;
  PaddingRows padding;
  Provenance provenance;
  RandomOrder random_order;
  RandomReplay random_replay;
  /// The number that the step's first node of a backward graph will have.
  uint64_t first_node;
  /// Whether a view from before the step may be used, since LibTorch gives it a tangent.
  bool allows_dual_views = false;
  /// Whether operators must not round float32 to TF32, nor a loss to 16 bits, which would hide a
  /// finite difference.
  bool needs_full_precision = false;
};

/// Serves one run. While it exists, it sees every LibTorch operator that its thread calls, and
/// - replaces each tensor given to `probe` by its stand-in, and a parameter's `data()` with it;
/// - refuses a view of a parameter from before the run, or a tensor that was computed from one,
///   which no perturbation would reach;
/// - gives the operator the random numbers that it had in the step's first run;
/// - lets a `WriteGuard` protect whatever the operator writes to;
/// - offers the operator to its `shortcuts`;
/// - steers the operator to a form that batches, and changes with its inputs as backprop says.
class Interposer final : public OperatorHook {
 public:
  enum class Runs : uint8_t {
    /// Runs may be batched, and may have stand-ins, tangents and taps.
    kAny,
    /// The parameters themselves hold each perturbation. So the closure may use fused kernels and
    /// other threads.
    kOnlyPlain,
  };

  Interposer(StepState& step, const WritePolicy& policy, Runs runs = Runs::kAny);
  ~Interposer() override;

  /// Asks `stand_in` at each use of `tensor`.
  void probe(const at::Tensor& tensor, std::function<at::Tensor()> stand_in);

  /// The same for a view of a parameter that this run has made with no stand-in in place.
  void probe_view(const at::Tensor& view, std::function<at::Tensor()> stand_in);

  /// Returns the stand-in for `tensor`, or `tensor` if it has none.
  [[nodiscard]] at::Tensor resolve(const at::Tensor& tensor) const;

  /// Whether the closure had gradients on when it called the current operator.
  [[nodiscard]] bool has_gradients_on() const { return has_gradients_on_; }

  [[nodiscard]] const Fingerprint& fingerprint() const { return fingerprint_; }

  /// From now on, operators record a backward graph unless the closure has gradients off.
  void show_graph() { hides_graph_ = graph_is_closures_ = false; }

  /// From now on, operators record no graph that only the closure needed.
  void end_closures_graph() { hides_graph_ |= graph_is_closures_; }

  void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) override;

  [[nodiscard]] const WriteGuard& writes() const { return writes_; }
  /// Notes in `outcome` how the run has left the tensors from outside that it wrote to.
  void note_outcome_in(Journal& outcome);

  std::vector<Tap*> taps;
  /// Whether recurrent layers, and attention with dropout, come here as their parts.
  bool opens_fused_operators = false;

  Shortcuts* shortcuts = nullptr;

 private:
  /// Whether the operator that the closure now calls must record a backward graph.
  [[nodiscard]] bool records_graph() const;
  /// Does the work of `call` for an operator that is not opened.
  void call_whole(const c10::OperatorHandle& op, const OperatorFacts& facts,
                  torch::jit::Stack* stack);

  /// Throws if the operator has passed on values that were computed from a parameter before the
  /// step.
  void refuse_earlier_values(const OperatorFacts& facts, std::span<const c10::IValue> results);

  /// Returns the parameter or probed view whose `data()` is `tensor`, or null.
  [[nodiscard]] const at::Tensor* behind_data(const at::Tensor& tensor) const;
  /// Throws if the closure's own transform has wrapped a parameter or view that has a stand-in.
  void refuse_wrapped_parameter(const at::Tensor& given) const;
  /// Returns what an operator must take in place of the tensor that the closure gave it.
  at::Tensor argument_for(const at::Tensor& given, bool for_values);
  /// Does that for the argument in `place`. One that is `spared` stays, and only its read is noted.
  void substitute(const OperatorFacts& facts, std::span<c10::IValue> arguments, size_t place,
                  bool spared);
  /// Runs the operator on its stand-ins. `first` is its first argument as the closure gave it.
  void run_operator(const c10::OperatorHandle& op, const OperatorFacts& facts,
                    torch::jit::Stack* stack, const c10::IValue& first);
  void prepare_set_data(const at::Tensor& target, const at::Tensor& source);
  void note_results(std::span<const c10::IValue> results);

  StepState& step_;
  WriteGuard writes_;
  bool lets_weights_change_;
  /// Runs that do not open it see none of its draws, so those must not count in `RandomOrder`.
  bool in_fused_operator_ = false;
  /// Unset if the runs are only plain.
  std::optional<ScriptCheck> script_;
  std::unordered_map<const c10::TensorImpl*, std::function<at::Tensor()>> probed_;
  std::vector<at::Tensor> probed_views_;
  /// The views of parameters that this run has made.
  std::unordered_set<const c10::TensorImpl*> own_views_;
  /// The memory of the current operator's arguments.
  std::vector<const c10::StorageImpl*> inputs_;
  /// The parameter from which one of those was computed before the step, if there is one.
  std::optional<size_t> computed_earlier_;
  Fingerprint fingerprint_;
  /// A model may ask whether gradients are on, and must take the branch that it takes in training.
  /// So the closure finds them on. But unless the caller or the closure needs a backward graph, no
  /// operator does.
  bool hides_graph_;
  bool graph_is_closures_ = !hides_graph_ && !at::GradMode::is_enabled();
  at::AutoGradMode as_in_training_{true};
  bool has_gradients_on_ = true;
  /// The functorch transforms that were active when the run began, and the number that the run's
  /// first node of a backward graph will have.
  size_t own_transforms_;
  uint64_t first_node_;
  /// Python takes another path for an `autograd.Function` if it sees a transform. ES needs only the
  /// function's forward operators, so its batched pass shows the transforms to operators alone.
  bool hides_transforms_ = (own_transforms_ > 0) && step_.needs_full_precision && hides_graph_;
  /// Autograd would run a device's backward pass on a worker thread, which has no interposer.
  bool had_autograd_threads_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

}  // namespace fwdgrad::detail
