// A credit assumes that noise at one example or token cannot reach certain losses. These tests
// shift some layers' outputs, run the closure, and look at which losses moved.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "fwdgrad/estimator/loss_credit.h"
#include "fwdgrad/run/perturbed_loss.h"
#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {

struct ReachTests {
  using Chosen = std::function<bool(const LayerUse&)>;

  /// It must return a loss for each example or token.
  PerturbedLoss loss;
  /// The losses of the run that `trace` followed.
  const at::Tensor& clean;
  const Trace& trace;
  const LossCredit& credit;
  Key key;
  /// Whether the operators have proved that examples do not affect each other.
  bool examples_are_apart = false;

  /// Whether noise on the `chosen` uses stays within each example. That is a matter of how the
  /// rows are laid out, so a run like one that has passed is not tested again.
  [[nodiscard]] bool keeps_examples_apart(const Chosen& chosen) const;

  /// Whether noise reaches only the losses that the credit counts. That may depend on the batch's
  /// values, so whatever is not proved is tested. Every use must have a row for each problem.
  [[nodiscard]] bool credit_is_unbiased() const;

 private:
  /// Whether noise on the `chosen` uses, within each of `sets` of problems, leaves all other
  /// problems' losses as they are.
  [[nodiscard]] bool noise_stays_within(const at::Tensor& sets, const Chosen& chosen) const;
  /// Stands in `Model::passed_tests` for the test with this `name`, on a run like the traced one.
  [[nodiscard]] uint64_t id_of(std::string_view name) const;
};

}  // namespace fwdgrad::detail
