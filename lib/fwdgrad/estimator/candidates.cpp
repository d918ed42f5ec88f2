#include "fwdgrad/estimator/candidates.h"

#include <ATen/ops/stack.h>

#include "fwdgrad/estimator/told.h"
#include "fwdgrad/general/swapped_values.h"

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
  const auto member = asked_->directions->members(index / std::ssize(steps), 1);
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
  return loss();
}

}  // namespace fwdgrad
