// From one plain run of a closure, decides how a step perturbs its activations: which layers take
// offsets, what has a slope of its own, and which parameters need noise on their values instead.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "fwdgrad/estimator/loss_credit.h"
#include "fwdgrad/estimator/task.h"
#include "fwdgrad/trace/residual_stream.h"
#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {

/// Serves one step. The task and the runner must outlive it.
class LayerPlan {
 public:
  /// Starts the runner. With an `input_budget` it is the plan of a lean step, which keeps what
  /// `LayerFinder::Setting` says, and gives the others no passes of their own.
  LayerPlan(const Task& task, LossRunner& runner, std::optional<int64_t> input_budget = {});

  [[nodiscard]] const std::vector<LayerUse>& uses() const { return finder_.uses(); }
  [[nodiscard]] bool kept_inputs() const { return finder_.kept_inputs(); }
  [[nodiscard]] const LossCredit& credit() const { return credit_; }
  /// Of the offsets: an entry for each use, or one that stands for none if there is no use.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// The plain run's losses, and the outputs of the readout if there is one.
  [[nodiscard]] const at::Tensor& clean() const { return clean_; }
  [[nodiscard]] const at::Tensor& outputs() const { return outputs_; }
  /// What is known of the result before anything is measured.
  [[nodiscard]] const Estimate& outline() const { return outline_; }

  /// The parameters that take noise on their values. `Estimate::with_weight_noise` has their
  /// places.
  [[nodiscard]] const std::vector<at::Tensor>& others() const { return others_; }
  [[nodiscard]] std::shared_ptr<const Directions> draw_for_others() const;
  /// If that noise shares the passes of the offsets, its size for each of the others. Otherwise
  /// there are none.
  [[nodiscard]] const std::vector<double>& rider_scales() const { return rider_scales_; }

  /// Whether the step only follows a `HeadBackpropGuess`. The uses are then those that it covers.
  [[nodiscard]] bool follows_head() const;
  /// That guess of the problems' gradients in the output of `use`. It is undefined for a use that
  /// it does not cover.
  [[nodiscard]] at::Tensor stream_gradient(const LayerUse& use) const;

  /// The closure, which returns a loss for each example or token if the objective has them.
  [[nodiscard]] at::Tensor losses() const;
  [[nodiscard]] LayerVisitor visitor(LayerVisitor::Visit visit) const;
  /// Runs the closure for a single member, with an interposer that `prepare` has set up.
  at::Tensor run(const std::function<void(Interposer&)>& prepare) const;

 private:
  at::Tensor run(const Closure& closure, const std::function<void(Interposer&)>& prepare) const;
  void find_layers();
  void find_stream_gradient();
  void choose_credit();
  /// Drops the uses whose outputs cannot be divided among the problems.
  void keep_to_problems();
  /// A biased credit cannot be tested as a whole. So this tests the uses whose shapes would look
  /// the same if tokens came before examples, as they do inside `MultiheadAttention`, and drops
  /// them if they fail.
  void drop_misordered_layers();
  /// Whether noise on the `chosen` uses, within each of `sets` of problems, leaves all other
  /// problems' losses as they are.
  [[nodiscard]] bool noise_stays_within(const at::Tensor& sets,
                                        const std::function<bool(const LayerUse&)>& chosen) const;
  /// While this stays the same, a run is taken to pass the tests that an earlier one passed.
  [[nodiscard]] std::vector<int64_t> description() const;
  /// Whether the credit's closed sets hold. Every use must have a row for each problem.
  [[nodiscard]] bool credit_is_unbiased() const;
  void drop_narrow_layers();
  void find_others();
  void choose_riders();
  /// Whether the step's noise and rule let Gaussian noise on weights share the offsets' passes.
  [[nodiscard]] bool allows_riders() const;
  /// Whether some of the uses are basic, and some are not.
  [[nodiscard]] bool has_both_kinds() const;
  [[nodiscard]] Layout::Entry offset_for(const LayerUse& use) const;

  const Task& task_;
  LossRunner& runner_;
  bool lean_;
  LayerFinder finder_;
  ResidualStream stream_;
  at::Tensor clean_;
  at::Tensor outputs_;
  LossCredit credit_;
  Layout layout_;
  Estimate outline_;
  std::vector<at::Tensor> others_;
  std::vector<double> rider_scales_;
};

}  // namespace fwdgrad::detail
