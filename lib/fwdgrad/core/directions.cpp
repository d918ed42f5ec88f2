#include "fwdgrad/core/directions.h"

#include <ATen/ops/cat.h>

#include <algorithm>

namespace fwdgrad {
namespace {

void check_operand(const char* function, const at::Tensor& operand, int64_t size) {
  TORCH_CHECK_VALUE(operand.is_floating_point() && operand.dim() > 0 && operand.size(-1) == size,
                    "fwdgrad::Directions::", function, ": expected floats of shape [..., ", size,
                    "], but got ", operand.scalar_type(), " of shape ", operand.sizes(), ".");
}

}  // namespace

std::vector<at::Tensor> Directions::members(int64_t first, int64_t count) const {
  TORCH_CHECK_INDEX(first >= 0 && count > 0 && count <= population_ - first,
                    "fwdgrad::Directions::members: cannot take ", count, " members from number ",
                    first, " of a population of ", population_, ".");
  auto tensors = draw(first, count);
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = tensors[i].to(layout_.entries[i].dtype);
  }
  return tensors;
}

at::Tensor Directions::dense() const {
  return detail::flatten_and_join(members(0, population_), 1);
}

at::Tensor Directions::project(const at::Tensor& v) const {
  check_operand("project", v, dimension());
  std::vector<at::Tensor> slopes;
  for (int64_t first = 0; first < population_; first += layout_.members_per_chunk()) {
    slopes.push_back(v.matmul(chunk(first, v).t()));
  }
  return at::cat(slopes, -1);
}

at::Tensor Directions::combine(const at::Tensor& coefficients) const {
  check_operand("combine", coefficients, population_);
  at::Tensor sum;
  for (int64_t first = 0; first < population_; first += layout_.members_per_chunk()) {
    const auto rows = chunk(first, coefficients);
    const auto part = coefficients.narrow(-1, first, rows.size(0)).matmul(rows);
    sum = sum.defined() ? sum.add_(part) : part;
  }
  return sum;
}

at::Tensor Directions::chunk(int64_t first, const at::Tensor& like) const {
  const int64_t count = std::min(layout_.members_per_chunk(), population_ - first);
  return detail::flatten_and_join(members(first, count), 1).to(like);
}

}  // namespace fwdgrad
