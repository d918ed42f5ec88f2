#include "fwdgrad/estimator/candidates.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>

#include "fwdgrad/backends/torch/swapped_values.h"
#include "fwdgrad/estimator/told.h"

namespace fwdgrad {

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
  const auto member = asked_->task.drawn->members(index / std::ssize(steps), 1);
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = weights[i].add(member[i][0], steps[index % std::ssize(steps)]);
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
  const at::NoGradGuard no_graph;
  const auto weights = (*this)[index];
  const detail::SwappedValues swapped(asked_->task.parameters);
  for (size_t i = 0; i < weights.size(); ++i) {
    swapped.set(i, weights[i]);
  }
  const bool last = index == size() - 1;
  const auto buffers = last ? at::TensorList() : at::TensorList(asked_->task.buffers);
  const detail::SwappedValues swapped_buffers(buffers);
  for (size_t i = 0; i < buffers.size(); ++i) {
    swapped_buffers.set(i, buffers[i].clone());
  }

  // Only the first call moves the generators on, so the caller's own draws never repeat.
  const detail::GeneratorStates now({weights.front().device()});
  if (!asked_->generators) {
    asked_->generators = now;
    return loss();
  }
  const auto put_back = c10::make_scope_exit([&] { now.restore(); });
  asked_->generators->restore();
  return loss();
}

}  // namespace fwdgrad
