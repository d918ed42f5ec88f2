#include "fwdgrad/core/sweep.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>

namespace fwdgrad::detail {
namespace {

void add_weighted(std::vector<at::Tensor>& sums, at::TensorList members, const at::Tensor& slopes) {
  const auto weights = usable(slopes);
  sums.resize(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    // A sum of many 16-bit terms would lose most of its digits.
    const auto dtype = c10::promoteTypes(members[i].scalar_type(), at::kFloat);
    const auto rows = members[i].unsqueeze(-1).flatten(1).to(dtype);
    if (sums[i].defined()) {
      sums[i].view(-1).addmv_(rows.t(), weights.to(dtype));
    } else {
      sums[i] = rows.t().mv(weights.to(dtype)).view(members[i].sizes().slice(1));
    }
  }
}

at::Tensor differences(const Stencil& stencil, const at::Tensor& losses, const at::Tensor& centre) {
  const auto ahead = losses[0].to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
  if (stencil.steps.size() == 2) {
    return (ahead - losses[1]) / stencil.span;
  }
  return (stencil.centred ? ahead - centre : ahead) / stencil.span;
}

}  // namespace

Measurement sweep(Evaluator& evaluator, const Directions& directions, const Stencil& stencil,
                  int64_t chunk_size) {
  Measurement result;
  if (stencil.centred) {
    result.loss = evaluator.centre();
  }
  std::vector<at::Tensor> slopes;
  std::vector<at::Tensor> losses;
  const int64_t population = directions.population();
  for (int64_t first = 0; first < population; first += chunk_size) {
    const auto members = directions.members(first, std::min(chunk_size, population - first));
    if (stencil.steps.empty()) {
      const auto tangents = evaluator.tangents(members);
      result.loss = tangents.loss;
      slopes.push_back(tangents.slopes);
    } else {
      losses.push_back(evaluator.losses(members, stencil.steps));
      slopes.push_back(differences(stencil, losses.back(), result.loss));
    }
    add_weighted(result.sums, members, slopes.back());
  }
  result.slopes = slopes.size() == 1 ? slopes.front() : at::cat(slopes);
  if (!result.loss.defined()) {
    result.loss = at::cat(losses, 1).mean();
  }
  return result;
}

}  // namespace fwdgrad::detail
