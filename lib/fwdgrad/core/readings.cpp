#include "fwdgrad/core/readings.h"

#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/runtime/interruption.h"

namespace fwdgrad {
namespace {

at::Tensor gram_matrix(const Directions& directions, int64_t memory_budget) {
  const Layout& layout = directions.layout();
  const int64_t population = directions.population();
  // Two blocks of rows are held at a time, each both as it was drawn and in float64.
  const int64_t block = std::max<int64_t>(memory_budget / (8 * detail::member_bytes(layout)), 1);
  const auto rows = [&](int64_t first) {
    const auto members = directions.members(first, std::min(block, population - first));
    return detail::flatten_and_join(members, 1 + layout.problem_dims())
        .to(at::kDouble)
        .movedim(0, -2);
  };

  auto shape = layout.problems;
  shape.insert(shape.end(), {population, population});
  const auto gram = at::zeros(shape, at::device(layout.device).dtype(at::kDouble));
  for (int64_t i = 0; i < population; i += block) {
    const auto left = rows(i);
    for (int64_t j = 0; j <= i; j += block) {
      detail::allow_interruption();
      const auto products = left.matmul((j == i ? left : rows(j)).mT());
      gram.slice(-2, i, i + block).slice(-1, j, j + block).copy_(products);
      gram.slice(-2, j, j + block).slice(-1, i, i + block).copy_(products.mT());
    }
  }
  return gram;
}

}  // namespace

Readings::Readings(const detail::Request& request, const detail::Measurement& measured)
    : directions_(request.directions),
      loss_(measured.loss),
      slopes_(measured.slopes.movedim(0, -1)),
      curvature_(measured.curvature),
      gram_and_inverse_(request.gram_and_inverse),
      span_(request.stencil.span),
      memory_budget_(request.chunking.budget(slopes_.device())) {
  if (measured.losses.defined() && measured.losses.numel() > 0) {
    losses_ = measured.losses.movedim({0, 1}, {-2, -1});
  }
}

const at::Tensor& Readings::losses() const {
  TORCH_CHECK_VALUE(losses_.defined(),
                    "fwdgrad::Readings::losses: there are none, because Dual evaluates no "
                    "perturbed loss, and a guess or a rule that needs curvature gives only slopes. "
                    "Use an ES probe, such as fwdgrad::Antithetic.");
  return losses_;
}

at::Tensor Readings::slopes_of(const at::Tensor& values) const {
  TORCH_CHECK_VALUE(values.sizes() == losses().sizes(),
                    "fwdgrad::Readings::slopes_of: the values must have the losses' shape, ",
                    losses().sizes(), ", but have ", values.sizes(), ".");
  const auto ahead = values.select(-2, 0);
  return (values.size(-2) == 2 ? ahead.sub(values.select(-2, 1)) : ahead).div(span_);
}

const at::Tensor& Readings::gram() const {
  at::Tensor& matrix = gram_and_inverse_->front();
  if (!matrix.defined()) {
    matrix = gram_matrix(*directions_, memory_budget_);
  }
  return matrix;
}

const at::Tensor& Readings::inverse_gram() const {
  at::Tensor& inverse = gram_and_inverse_->back();
  if (!inverse.defined()) {
    const auto kept = slopes_.isfinite();
    inverse = at::linalg_pinv(gram().mul(kept.unsqueeze(-1)).mul(kept.unsqueeze(-2)),
                              detail::kNegligibleEigenvalue, /*hermitian=*/true);
  }
  return inverse;
}

const at::Tensor& Readings::curvature() const {
  TORCH_CHECK_VALUE(curvature_.defined(),
                    "fwdgrad::Readings::curvature: it was not measured. Set needs_curvature in the "
                    "rule's traits.");
  return curvature_;
}

}  // namespace fwdgrad
