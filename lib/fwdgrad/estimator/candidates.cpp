#include "fwdgrad/estimator/candidates.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "fwdgrad/estimator/told.h"
#include "fwdgrad/run/closure_measurer.h"
#include "fwdgrad/run/row_run.h"
#include "fwdgrad/runtime/copies.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/runtime/rounding.h"
#include "fwdgrad/trace/swapped_values.h"

namespace fwdgrad {
namespace {

/// Returns `loss()` while the parameters hold `weights`. Unless `advances`, it undoes what that
/// did.
double loss_at_weights(const detail::Asked& asked, at::TensorList weights, bool advances,
                       const std::function<double()>& loss) {
  const detail::Task& task = asked.task;
  detail::OperatorHook::refuse_nesting(task.parameters, *task.model);
  // The loss's own writes to the weights are undone, and so do not move the centre.
  const auto recount = c10::make_scope_exit([&] { asked.writes = asked.count_writes(); });
  detail::StepState& step = asked.calls;
  step.weights = detail::WeightMemory(task.parameters);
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
  if (task.model->script) {
    detail::forget_optimised_graphs(*task.model->script);
  }
  const at::NoGradGuard no_graph;
  step.needs_full_precision = true;
  const double value = [&] {
    const detail::Interposer interposer(
        step, {.journal = journal, .weights_journal = &journal, .spares_records = true},
        detail::Interposer::Runs::kOnlyPlain);
    return loss();
  }();
  step.random_replay.finish_run();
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
  asked_->require_centre();
  std::vector<at::Tensor> weights = asked_->centre;
  if (index == asked_->perturbed()) {
    return copies_of(weights);
  }
  const auto& steps = asked_->stencil.steps;
  const detail::OwnArithmetic own_arithmetic;
  const int64_t number = index / std::ssize(steps);
  const auto member = directions()->chunk({.first = number}, /*lazily=*/true);
  const auto request = asked_->task.request(directions());
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = request.moved(weights[i], member, i, steps[index % std::ssize(steps)])[0];
  }
  return weights;
}

std::vector<at::Tensor> Candidates::stacked() const {
  asked_->require_centre();
  const detail::OwnArithmetic own_arithmetic;
  const Directions& directions = *asked_->task.drawn;
  const auto& steps = asked_->stencil.steps;
  const auto request = asked_->task.request(asked_->task.drawn);
  std::vector<at::Tensor> all;
  for (const auto& entry : directions.layout().entries) {
    const at::Tensor& centre = asked_->centre[all.size()];
    all.push_back(centre.new_empty(entry.stacked(size())));
    all.back().slice(0, asked_->perturbed()).copy_(centre);
  }
  const int64_t chunk = detail::Chunking{}.members(directions.layout());
  for (int64_t first = 0; first < directions.population(); first += chunk) {
    const int64_t end = std::min(first + chunk, directions.population());
    const auto members = directions.chunk({.first = first, .count = end - first}, /*lazily=*/false);
    const int64_t stride = std::ssize(steps);
    for (size_t i = 0; i < all.size(); ++i) {
      for (int64_t k = 0; k < stride; ++k) {
        all[i]
            .slice(0, (first * stride) + k, end * stride, stride)
            .copy_(request.moved(asked_->centre[i], members, i, steps[k]));
      }
    }
  }
  return all;
}

at::Tensor Candidates::dense() const {
  return detail::flatten_and_join(stacked(), 1 + asked_->task.options.problem_dims);
}

void Candidates::by_rows(const std::vector<int64_t>& members,
                         const std::function<void()>& body) const {
  const auto run = open_rows(members);
  body();
  run->finish();
}

std::shared_ptr<detail::RowRun> Candidates::open_rows(const std::vector<int64_t>& members) const {
  using detail::kByRows;
  const detail::Task& task = asked_->task;
  TORCH_CHECK_VALUE(directions()->factor_layout() != nullptr, kByRows,
                    "it needs standard noise of low rank, for one problem. Set the option `rank`.");
  TORCH_CHECK_VALUE(!members.empty(), kByRows,
                    "it needs a candidate for each row, but was given none.");
  for (const int64_t index : members) {
    TORCH_CHECK_INDEX(index >= 0 && index < size(), kByRows, "a candidate must be from 0 to ",
                      size() - 1, ", but one is ", index, ".");
  }
  asked_->require_centre();
  TORCH_CHECK_VALUE(
      task.rates || std::ranges::equal(task.parameters, asked_->centre, &at::Tensor::equal),
      kByRows, "the parameters have changed since `ask`.");
  if (task.model->script) {
    detail::forget_optimised_graphs(*task.model->script);
  }
  return std::make_shared<detail::RowRun>(
      detail::RowRun::Setting{.weights = asked_->calls.weights,
                              .model = *task.model,
                              .request = task.request(directions()),
                              .candidates = members,
                              .padding = asked_->calls.padding},
      task.parameters);
}

Candidates::Outcome Candidates::run(const Unroll& unroll, const UnrollState& states) const {
  asked_->require_centre();
  for (const auto& all : states) {
    TORCH_CHECK_VALUE(
        all.defined() && all.dim() > 0 && all.size(0) == size(),
        "fwdgrad::Candidates::run: each tensor of the states needs a row for each of the ", size(),
        " candidates.");
  }
  const detail::OwnArithmetic own_arithmetic;
  detail::CandidateStates carried(unroll, states, std::ssize(asked_->stencil.steps));
  const Objective window([&] { return carried.run_window(); });
  const auto recount = c10::make_scope_exit([&] { asked_->writes = asked_->count_writes(); });
  detail::Task task = asked_->task;
  task.set_objective(window);
  Outcome outcome = task.with_runner([&](detail::LossRunner& runner) {
    runner.start();
    const detail::Request request = task.request(directions());
    const detail::PerturbedLoss loss{
        .runner = runner, .closure = *task.loss, .tensors = task.parameters, .states = &carried};
    const auto measured = detail::ClosureMeasurer(request, loss, task.options.batched)
                              .measure(request.everyone(), /*with_sums=*/false);
    auto losses = measured.losses.t().flatten();
    losses = request.stencil.centred ? at::cat({losses, measured.loss.unsqueeze(0)}) : losses;
    // The state of a candidate that failed would spoil the buffers, so the first other one serves.
    carried.choose(losses.isfinite().to(at::kInt).argmax().item<int64_t>());
    runner.commit(measured.slopes, task.span());
    asked_->calls.padding.note_reads(runner.padding());
    return Outcome{
        .losses = losses, .states = carried.after(), .loop_reason = measured.loop_reason};
  });
  detail::warn_of_loop(task, outcome.loop_reason);
  return outcome;
}

std::shared_ptr<const Directions> Candidates::directions() const { return asked_->task.drawn; }

double Candidates::sigma() const { return detail::sigma_of(asked_->task.options.probe); }

Candidates Candidates::along(std::shared_ptr<const Directions> directions) const {
  const Directions& own = *asked_->task.drawn;
  TORCH_CHECK_VALUE(directions && directions->population() == own.population() &&
                        directions->layout() == own.layout(),
                    "fwdgrad::Candidates::along: the directions must have the candidates' "
                    "population and layout.");
  auto other = std::make_shared<detail::Asked>(asked_->task, asked_->step, asked_->stencil,
                                               asked_->centre, asked_->asker, asked_->writes);
  other->calls.padding = asked_->calls.padding;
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
      if (!asked_->task.model->habits.learns_of_graph(error.what())) {
        throw;
      }
    }
  }
}

}  // namespace fwdgrad
