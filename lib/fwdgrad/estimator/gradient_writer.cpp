#include "fwdgrad/estimator/gradient_writer.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <cmath>

#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {

void GradientWriter::write(size_t place, LazyTensor gradient) {
  written_[place] = true;
  if (task_.rates && task_.rate_of(place).rate == 0) {
    return;
  }
  if (!task_.rates) {
    gradient.block_values = LazyTensor().block_values;
  }
  if (!task_.rehearsal && task_.parameters[place].requires_grad() &&
      !torch::autograd::impl::hooks(task_.parameters[place]).empty()) {
    gradient = LazyTensor::of(through_hooks(place, gradient)).front();
  }
  auto block = block_of(place, gradient, 0);
  const auto factor =
      task_.options.normalise ? normalising_factor(place, gradient, block) : at::Tensor();
  for (int64_t first = 0; first < gradient.rows(); first += gradient.block_rows()) {
    block = first == 0 ? block : block_of(place, gradient, first);
    if (factor.defined()) {
      block.mul_(factor);
    }
    if (task_.rates) {
      descend(place, first, block);
    } else {
      estimate_.gradients[place] = block.to(task_.weights.entries[place].dtype);
    }
    block.reset();
  }
}

void GradientWriter::finish() {
  for (size_t place = 0; place < written_.size(); ++place) {
    if (written_[place]) {
      continue;
    }
    estimate_.unreached.push_back(place);
    if (!task_.rates) {
      estimate_.gradients[place] =
          task_.parameters[place].new_zeros(task_.parameters[place].sizes());
    }
  }
}

at::Tensor GradientWriter::through_hooks(size_t place, const LazyTensor& gradient) const {
  const at::Tensor& parameter = task_.parameters[place];
  torch::autograd::variable_list gradients{gradient.whole().to(parameter.scalar_type())};
  for (const auto& hook : torch::autograd::impl::hooks(parameter)) {
    gradients = (*hook)(gradients);
  }
  // A hook may return a tensor that it keeps.
  return gradients.front().to(task_.weights.working_dtype(), /*non_blocking=*/false, /*copy=*/true);
}

at::Tensor GradientWriter::block_of(size_t place, const LazyTensor& gradient, int64_t first) const {
  auto block = gradient.block(first);
  if (const auto row = padding_.row_of(place);
      row && *row >= first && *row < first + block.size(0)) {
    block[*row - first].zero_();
  }
  return block;
}

at::Tensor GradientWriter::normalising_factor(size_t place, const LazyTensor& gradient,
                                              const at::Tensor& first_block) const {
  const auto dtype = c10::promoteTypes(first_block.scalar_type(), at::kFloat);
  const auto squares_of = [&](const at::Tensor& block) {
    const auto values = flatten_past(block, task_.weights.problem_dims()).to(dtype);
    return (values.dim() == 1 ? values.dot(values) : values.square().sum(-1)).to(at::kDouble);
  };
  const auto squares = squares_of(first_block);
  for (int64_t first = gradient.block_rows(); first < gradient.rows();
       first += gradient.block_rows()) {
    squares.add_(squares_of(block_of(place, gradient, first)));
  }
  const int64_t count = task_.parameters[place].numel() / squares.numel();
  return per_problem(
      squares.rsqrt().mul_(std::sqrt(count)).masked_fill_(squares.eq(0), 0).to(dtype), first_block);
}

void GradientWriter::descend(size_t place, int64_t first, const at::Tensor& block) {
  const at::Tensor& weights = task_.parameters[place];
  const auto [rate, weight_decay] = task_.rate_of(place);
  if (weight_decay != 0) {
    measured_nothing_ = measured_nothing_ ? *measured_nothing_ : measured_nothing(estimate_);
    if (!*measured_nothing_) {
      block.add_(weights.dim() == 0 ? weights : weights.narrow(0, first, block.size(0)),
                 weight_decay);
    }
  }
  const Key rounding = task_.key.fold(Purpose::kRounding).fold(place).fold(Purpose::kRounding);
  add_to_rows(weights, weights, first, block, -rate, {.key = rounding});
}

}  // namespace fwdgrad::detail
