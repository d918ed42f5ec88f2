#include "fwdgrad/estimator/candidates.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "fwdgrad/backends/torch/process_switches.h"
#include "fwdgrad/backends/torch/swapped_values.h"
#include "fwdgrad/core/own_arithmetic.h"
#include "fwdgrad/core/rounding.h"
#include "fwdgrad/estimator/told.h"

namespace fwdgrad {
namespace {

/// Returns `loss()` while the parameters hold `weights`. Unless `advances`, it undoes what that
/// did.
double loss_at_weights(const detail::Asked& asked, at::TensorList weights, bool advances,
                       const std::function<double()>& loss) {
  const detail::Task& task = asked.task;
  detail::Interposer::refuse_nesting(task.parameters);
  detail::StepState step(task.parameters, *task.model);
  const detail::SwappedValues swapped(task.parameters);
  for (size_t i = 0; i < weights.size(); ++i) {
    swapped.set(i, weights[i]);
  }
  // The loss may also write to the module's buffers through their memory, which no operator shows.
  detail::Journal journal;
  for (const auto& buffer : task.model->buffers) {
    if (buffer.has_storage()) {
      journal.note_values(buffer);
    }
  }
  // An optimised graph would draw other dropout masks than the first calls did.
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  if (task.model->script) {
    detail::forget_optimised_graphs(*task.model->script);
  }
  if (task.model->note_attributes) {
    journal.note(task.model->note_attributes());
  }

  // Only the first call moves the generators on, so the caller's own draws never repeat.
  const detail::GeneratorStates now({task.weights.device});
  const bool first = !asked.generators;
  const auto put_back = c10::make_scope_exit([&] {
    if (!first) {
      now.restore();
    }
  });
  (first ? asked.generators.emplace(now) : *asked.generators).restore();

  const at::NoGradGuard no_graph;
  const detail::FullPrecisionKernels full_precision(task.weights.device);
  const double value = [&] {
    step.provenance = std::move(asked.provenance);
    const auto hand_on =
        c10::make_scope_exit([&] { asked.provenance = std::move(step.provenance); });
    const detail::Interposer interposer(
        step, {.journal = journal, .weights_journal = &journal, .spares_records = true},
        detail::Interposer::Runs::kOnlyPlain);
    return loss();
  }();
  if (advances && !asked.carries_state()) {
    journal.keep();
  }
  return value;
}

}  // namespace

int64_t Candidates::size() const { return asked_->size(); }

std::vector<at::Tensor> Candidates::operator[](int64_t index) const {
  TORCH_CHECK_INDEX(index >= 0 && index < size(),
                    "fwdgrad::Candidates: the index must be from 0 to ", size() - 1, ", but is ",
                    index, ".");
  std::vector<at::Tensor> weights = asked_->centre;
  if (index == asked_->perturbed()) {
    for (auto& weight : weights) {
      weight = weight.clone();
    }
    return weights;
  }
  const auto& steps = asked_->stencil.steps;
  const detail::OwnArithmetic own_arithmetic;
  const int64_t number = index / std::ssize(steps);
  const auto member = asked_->task.drawn->members(number, 1);
  const auto rounding = asked_->task.request(asked_->task.drawn).rounding;
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = detail::add_without_bias(weights[i], member[i], steps[index % std::ssize(steps)],
                                          {.key = rounding.fold(i), .first_member = number})[0];
  }
  return weights;
}

at::Tensor Candidates::dense() const {
  std::vector<at::Tensor> rows;
  rows.reserve(size());
  for (int64_t index = 0; index < size(); ++index) {
    rows.push_back(detail::flatten_and_join((*this)[index], asked_->task.options.problem_dims));
  }
  return at::stack(rows);
}

double Candidates::evaluate(int64_t index, const std::function<double()>& loss) const {
  const auto attempt = [&] {
    return loss_at_weights(*asked_, (*this)[index], index == size() - 1, loss);
  };
  // Each of the two reasons to go round again can arise only once.
  while (true) {
    try {
      const double value = attempt();
      if (!asked_->carries_state()) {
        return value;
      }
      // The loss may have been computed in float32, and may round differently the second time.
      const auto rounded = [](double number) { return at::scalar_tensor(number, at::kFloat); };
      detail::RepeatCheck([&] { return rounded(attempt()); }, rounded(value))
          .refuse_carried_state();
      asked_->repeats = true;
    } catch (const std::exception& error) {
      if (!asked_->task.model->learns_of_graph(error.what())) {
        throw;
      }
    }
  }
}

}  // namespace fwdgrad
