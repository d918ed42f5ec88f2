// From one plain run of a closure, decides how a step perturbs its activations: which layers take
// offsets, what has a slope of its own, and which parameters need noise on their values instead.
#pragma once

#include <string>
#include <vector>

#include "fwdgrad/estimator/example_proof.h"
#include "fwdgrad/estimator/reach_tests.h"
#include "fwdgrad/estimator/task.h"
#include "fwdgrad/trace/residual_stream.h"

namespace fwdgrad::detail {

/// Serves one step. The task and the runner must outlive it.
class LayerPlan {
 public:
  /// Starts the runner.
  LayerPlan(const Task& task, LossRunner& runner);

  [[nodiscard]] const Trace& trace() const { return trace_; }
  [[nodiscard]] const std::vector<LayerUse>& uses() const { return trace_.uses(); }
  [[nodiscard]] const LossCredit& credit() const { return credit_; }
  /// As in `Estimate`.
  [[nodiscard]] const std::string& shared_slope_reason() const { return shared_slope_reason_; }
  /// Of the offsets: an entry for each use, or one that stands for none if there is no use.
  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// The plain run's losses. For a guess, also the outputs of the readout if there is one.
  [[nodiscard]] const at::Tensor& clean() const { return clean_; }
  [[nodiscard]] const at::Tensor& outputs() const { return outputs_; }

  /// Returns the places of the parameters that offsets do not account for, and that therefore take
  /// noise on their values. Throws if the rule cannot serve them.
  [[nodiscard]] std::vector<size_t> with_weight_noise() const;

  /// The places of those whose noise shares the passes of the offsets, with the size of that noise.
  [[nodiscard]] const std::vector<size_t>& riders() const { return riders_; }
  [[nodiscard]] const std::vector<double>& rider_scales() const { return rider_scales_; }

  /// Notes that a perturbed run could not give the use with this `number` its offset.
  void give_up(size_t number);

  /// A `HeadBackpropGuess` of the problems' gradients in the output of `use`. It is undefined for a
  /// use that the guess does not cover.
  [[nodiscard]] at::Tensor stream_gradient(const LayerUse& use) const;

  /// Calls the closure, which returns a loss for each example or token if the objective has them.
  [[nodiscard]] at::Tensor losses() const;

 private:
  void find_layers();
  void find_stream_gradient();
  void choose_credit();
  /// Drops the uses whose outputs cannot be divided among the problems.
  void keep_to_problems();
  /// A biased credit cannot be tested as a whole. So this tests the uses whose shapes would look
  /// the same if tokens came before examples, as they do inside `MultiheadAttention`, and drops
  /// them if they fail.
  void drop_misordered_layers();

  [[nodiscard]] bool has_row_for_each_problem() const;
  [[nodiscard]] ReachTests reach_tests() const;

  void drop_narrow_layers();
  void choose_riders();
  /// Whether the step's noise and rule let Gaussian noise on weights share the offsets' passes.
  [[nodiscard]] bool allows_riders() const;
  [[nodiscard]] Layout::Entry offset_for(const LayerUse& use) const;

  const Task& task_;
  LossRunner& runner_;
  Trace trace_;
  ResidualStream stream_;
  ExampleProof proof_;
  at::Tensor clean_;
  at::Tensor outputs_;
  LossCredit credit_;
  std::string shared_slope_reason_;
  Layout layout_;
  std::vector<size_t> riders_;
  std::vector<double> rider_scales_;
};

}  // namespace fwdgrad::detail
