// Ask and tell: a step whose losses are computed outside the library.
#pragma once

#include <memory>
#include <optional>

#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/runtime/generator_states.h"

namespace fwdgrad::detail {

/// What `Candidates` stands for.
struct Asked {
  /// Its directions are already drawn.
  Task task;
  uint64_t step;
  Stencil stencil = stencil_of(task.options.probe);
  /// A copy of the parameters. A lean step has no room for one, and shares their memory.
  std::vector<at::Tensor> centre{};
  /// Identifies the estimator that asked.
  std::shared_ptr<const void> asker{};
  /// `count_writes()`, as the candidates last left the parameters.
  mutable int64_t writes = count_writes();
  /// What the calls of the candidates share, and what they have shown.
  mutable StepState calls{task.parameters, *task.model};
  /// Whether those calls have been found to repeat, although one read what an earlier one made.
  mutable bool repeats = task.options.accept_noisy_loss;

  /// Whether a call has read what an earlier one made, and that has not been looked into.
  [[nodiscard]] bool carries_state() const { return !repeats && calls.provenance.carried_over(); }

  /// Returns LibTorch's count of the writes to the parameters.
  [[nodiscard]] int64_t count_writes() const;
  /// Throws if the candidates cannot be formed: inside `by_rows`, or once a shared centre has
  /// moved.
  void require_centre() const;

  /// The candidates other than the centre.
  [[nodiscard]] int64_t perturbed() const {
    return std::ssize(stencil.steps) * task.options.population;
  }
  [[nodiscard]] int64_t size() const { return perturbed() + (stencil.centred ? 1 : 0); }
};

/// Throws unless losses alone are enough for the task.
std::shared_ptr<const Asked> ask(const Task& task, uint64_t step,
                                 std::shared_ptr<const void> asker);

/// The weights, with `losses` in place of a loss to run. Throws unless there is one for each
/// candidate.
std::unique_ptr<Variables> told_variables(const Asked& asked, const at::Tensor& losses);

}  // namespace fwdgrad::detail
