#include "fwdgrad/estimator/rules.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_eigh.h>
#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fwdgrad/core/readout.h"

namespace fwdgrad::detail {
namespace {

/// An eigenvalue this far below the largest may be the rounding of float32 vectors.
constexpr double kNegligibleEigenvalue = 1e-10;

/// E E^T in float64, from two blocks of rows at a time: `[..., S, S]`.
at::Tensor gram_matrix(Instrument& instrument) {
  const Layout& layout = instrument.layout();
  const Directions& directions = instrument.directions();
  const int64_t population = directions.population();
  // Two blocks, each both as it is drawn and in float64.
  const int64_t block = std::max<int64_t>(
      memory_budget(instrument.task().chunking(), layout.device) / (8 * layout.member_bytes()), 1);
  const auto rows = [&](int64_t first) {
    const auto members = directions.members(first, std::min(block, population - first));
    return flatten_and_join(members, 1 + layout.problem_dims()).to(at::kDouble).movedim(0, -2);
  };

  auto shape = layout.problems;
  shape.insert(shape.end(), {population, population});
  const auto gram = at::zeros(shape, at::device(layout.device).dtype(at::kDouble));
  for (int64_t i = 0; i < population; i += block) {
    const auto left = rows(i);
    for (int64_t j = 0; j <= i; j += block) {
      const auto products = left.matmul((j == i ? left : rows(j)).mT());
      gram.slice(-2, i, i + block).slice(-1, j, j + block).copy_(products);
      gram.slice(-2, j, j + block).slice(-1, i, i + block).copy_(products.mT());
    }
  }
  return gram;
}

Weighed weigh_by(Instrument& instrument, MeanOfSlopes /*rule*/) {
  const auto measured = instrument.measure_population(/*with_sums=*/false);
  return {.measured = measured,
          .coefficients = usable(measured.slopes) / count_usable(measured.slopes).clamp_min_(1)};
}

Weighed weigh_by(Instrument& instrument, CentredRanks /*rule*/) {
  const auto measured = instrument.measure_population(/*with_sums=*/false);
  const auto ranks = centred_ranks(measured.losses.flatten(0, 1).movedim(0, -1));
  Stencil stencil = instrument.probe();
  stencil.centred = false;
  return {
      .measured = measured,
      .coefficients = differences(ranks.movedim(-1, 0).reshape_as(measured.losses), {}, stencil) /
                      measured.slopes.size(0)};
}

Weighed weigh_by(Instrument& instrument, Projection /*rule*/) {
  const auto measured = instrument.measure_population(/*with_sums=*/false);
  return {.measured = measured,
          .coefficients = Projector(instrument, measured.slopes)(measured.slopes)};
}

Weighed weigh_by(Instrument& instrument, GaussNewton rule) {
  const auto measured = instrument.measure_outputs();
  const Readout& readout = *instrument.task().readout;
  const auto dtype = c10::promoteTypes(measured.slopes.scalar_type(), at::kFloat);
  const auto outputs = measured.loss.to(dtype);
  const auto tangents = measured.slopes.to(dtype);
  const auto slopes = tangents.flatten(1).mv(readout.error(outputs).flatten()) / outputs.size(0);

  const auto kept = usable(tangents) * per_problem(slopes.isfinite(), tangents);
  const auto curvature = kept.flatten(1).mm(readout.curve(outputs, kept).flatten(1).t());
  const auto [values, vectors] =
      at::linalg_eigh(usable(curvature).to(at::kDouble) / outputs.size(0));
  // Without damping, an eigenvalue that is only rounding would be taken for a flat direction.
  const double rounding = dtype == at::kDouble ? kNegligibleEigenvalue : 1e-6;
  const auto damped = values + (rule.damping * values[-1]);
  const auto inverse = damped.reciprocal().masked_fill_(damped <= rounding * values[-1], 0);
  const auto coefficients = vectors.mv(inverse * vectors.t().mv(usable(slopes).to(at::kDouble)));
  return {.measured = {.loss = readout.losses(outputs).mean(), .slopes = slopes, .sums = {}},
          .coefficients = coefficients.to(dtype)};
}

/// A guide's directions are sqrt(D) times as long as its paper's.
std::vector<at::Tensor> rescale(const Instrument& instrument, std::vector<at::Tensor> gradients) {
  const auto& guide = instrument.task().options.guide;
  const auto& subspace = instrument.task().sampler.guide;
  if (!guide || !subspace || std::holds_alternative<GaussNewton>(instrument.task().options.rule)) {
    return gradients;
  }
  const Layout& layout = instrument.layout();
  const auto flat = layout.join(gradients);
  return layout.split(guide->unbiased
                          ? subspace->whiten(flat)
                          : flat * (guide->scale / static_cast<double>(layout.dimension())));
}

}  // namespace

Weighed weigh(Instrument& instrument) {
  return std::visit([&](auto rule) { return weigh_by(instrument, rule); },
                    instrument.task().options.rule);
}

Estimate plain_estimate(Instrument& instrument) {
  // The mean needs no second pass: each direction is added while it is at hand.
  if (std::holds_alternative<MeanOfSlopes>(instrument.task().options.rule)) {
    const auto measured = instrument.measure_population(/*with_sums=*/true);
    return instrument.finish(rescale(instrument, mean_of(measured)), measured.loss,
                             measured.slopes);
  }
  const auto [measured, coefficients] = weigh(instrument);
  return instrument.finish(rescale(instrument, instrument.combine(coefficients)), measured.loss,
                           measured.slopes);
}

Projector::Projector(Instrument& instrument, const at::Tensor& measured_slopes) {
  const auto kept = measured_slopes.isfinite().movedim(0, -1);
  const auto gram = gram_matrix(instrument) * kept.unsqueeze(-1) * kept.unsqueeze(-2);
  const auto inverse = at::linalg_pinv(gram, kNegligibleEigenvalue, /*hermitian=*/true);
  const auto rank = (inverse * gram).sum({-2, -1}, /*keepdim=*/true).round().clamp_min(1);
  matrix_ = inverse * instrument.layout().dimension() / rank;
}

at::Tensor Projector::operator()(const at::Tensor& slopes) const {
  const auto column = usable(slopes).movedim(0, -1).unsqueeze(-1).to(at::kDouble);
  return matrix_.matmul(column).squeeze(-1).movedim(-1, 0).to(
      c10::promoteTypes(slopes.scalar_type(), at::kFloat));
}

}  // namespace fwdgrad::detail
