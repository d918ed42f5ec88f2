#include "fwdgrad/estimator/candidates.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <algorithm>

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
  step.needs_full_precision = true;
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

std::vector<at::Tensor> Candidates::stacked() const {
  const detail::OwnArithmetic own_arithmetic;
  const Directions& directions = *asked_->task.drawn;
  const auto& steps = asked_->stencil.steps;
  const auto rounding = asked_->task.request(asked_->task.drawn).rounding;
  std::vector<at::Tensor> all;
  for (const auto& entry : directions.layout().entries) {
    const at::Tensor& centre = asked_->centre[all.size()];
    all.push_back(centre.new_empty(entry.stacked(size())));
    all.back().slice(0, asked_->perturbed()).copy_(centre);
  }
  const int64_t chunk = detail::Chunking{}.members(directions.layout());
  for (int64_t first = 0; first < directions.population(); first += chunk) {
    const int64_t end = std::min(first + chunk, directions.population());
    const auto members = directions.members(first, end - first);
    const int64_t stride = std::ssize(steps);
    for (size_t i = 0; i < all.size(); ++i) {
      for (int64_t k = 0; k < stride; ++k) {
        all[i]
            .slice(0, (first * stride) + k, end * stride, stride)
            .copy_(detail::add_without_bias(asked_->centre[i], members[i], steps[k],
                                            {.key = rounding.fold(i), .first_member = first}));
      }
    }
  }
  return all;
}

at::Tensor Candidates::dense() const {
  const auto all = stacked();
  const int64_t kept = 1 + asked_->task.options.problem_dims;
  return all.size() == 1 ? detail::flatten_past(all.front(), kept)
                         : detail::flatten_and_join(all, kept);
}

Candidates Candidates::along(std::shared_ptr<const Directions> directions) const {
  auto other = std::make_shared<detail::Asked>(detail::Asked{.task = asked_->task,
                                                             .step = asked_->step,
                                                             .centre = asked_->centre,
                                                             .asker = asked_->asker});
  other->task.drawn = std::move(directions);
  return Candidates(std::move(other));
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
