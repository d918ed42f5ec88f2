#include "fwdgrad/core/directions.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "fwdgrad/core/perturbation.h"

namespace fwdgrad {
namespace {

void check_operand(const char* function, const at::Tensor& operand, std::vector<int64_t> shape,
                   int64_t size) {
  shape.push_back(size);
  const int64_t extra = operand.dim() - std::ssize(shape);
  TORCH_CHECK_VALUE(
      operand.is_floating_point() && extra >= 0 && operand.sizes().slice(extra) == shape,
      "fwdgrad::Directions::", function, ": expected floats of shape [..., ",
      c10::Join(", ", shape), "], but got ", operand.scalar_type(), " of shape ", operand.sizes(),
      ".");
}

}  // namespace

std::vector<at::Tensor> Directions::members(int64_t first, int64_t count) const {
  TORCH_CHECK_INDEX(first >= 0 && count > 0 && count <= population_ - first,
                    "fwdgrad::Directions::members: cannot take ", count, " members from number ",
                    first, " of a population of ", population_, ".");
  auto tensors = draw(first, count);
  detail::check_fit("fwdgrad::Directions: a draw or its transform", tensors, layout_, {count});
  return layout_.cast(std::move(tensors));
}

detail::Chunk Directions::chunk(detail::Members range, bool /*lazily*/) const {
  detail::Chunk result{.members = range};
  for (auto& noise : members(range.first, range.count)) {
    result.parts.push_back(std::make_shared<detail::HeldNoise>(std::move(noise)));
  }
  return result;
}

at::Tensor Directions::dense() const { return rows(0, population_); }

at::Tensor Directions::project(const at::Tensor& v) const {
  check_operand("project", v, layout_.problems, dimension());
  const int64_t count = detail::Chunking{}.members(layout_);
  std::vector<at::Tensor> slopes;
  for (int64_t first = 0; first < population_; first += count) {
    slopes.push_back(v.unsqueeze(-2).matmul(rows(first, count).to(v).mT()).squeeze(-2));
  }
  return at::cat(slopes, -1);
}

at::Tensor Directions::combine(const at::Tensor& coefficients) const {
  check_operand("combine", coefficients, layout_.problems, population_);
  const int64_t count = detail::Chunking{}.members(layout_);
  at::Tensor sum;
  for (int64_t first = 0; first < population_; first += count) {
    const auto weights = coefficients.slice(-1, first, first + count).unsqueeze(-2);
    const auto part = weights.matmul(rows(first, count).to(weights)).squeeze(-2);
    sum = sum.defined() ? sum.add_(part) : part;
  }
  return sum;
}

at::Tensor Directions::rows(int64_t first, int64_t count) const {
  const auto tensors = members(first, std::min(count, population_ - first));
  return detail::flatten_and_join(tensors, 1 + layout_.problem_dims()).movedim(0, -2);
}

}  // namespace fwdgrad
