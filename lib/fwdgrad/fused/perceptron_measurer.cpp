#include "fwdgrad/fused/perceptron_measurer.h"

#include <algorithm>

#include "fwdgrad/fused/algebra_evaluator.h"
#include "fwdgrad/fused/perceptron_reduction.h"
#include "fwdgrad/fused/simd_clean_pass.h"
#include "fwdgrad/fused/simd_measure.h"
#include "fwdgrad/runtime/heap.h"

namespace fwdgrad::detail {
namespace {

/// Returns why a layer draws densely, or nothing if it is reduced, given that the first layer is.
std::string layer_dense_reason(const PerceptronBatch& batch, const Request& request, size_t layer) {
  if (layer > 0 && !request.stencil.steps.empty()) {
    return kInputsDiffer;
  }
  if (layer > 0 && layer + 1 == batch.layers()) {
    return "the fused kernels do not reduce the output layer";
  }
  const auto& weight = batch.weight(layer);
  return ReducedDraw::dense_reason(batch.examples(), weight.size(1), weight.size(0),
                                   request.directions->population());
}

std::vector<std::string> perceptron_dense_reasons(const PerceptronBatch& batch,
                                                  const Request& request, int64_t least_saving) {
  std::vector<std::string> reasons(batch.parameters.size(), request.dense_reason);
  int64_t saving = 0;
  for (size_t l = 0; request.dense_reason.empty() && l < batch.layers(); ++l) {
    auto reason = layer_dense_reason(batch, request, l);
    if (reason.empty() && !reasons.front().empty()) {
      reason = "the first layer draws densely";
    }
    reasons[2 * l] = reasons[(2 * l) + 1] = reason;
    if (reason.empty()) {
      const auto& weight = batch.weight(l);
      saving += weight.size(0) * (weight.size(1) + 1 - batch.examples());
    }
  }
  if (saving * request.directions->population() < least_saving) {
    std::ranges::replace(reasons, std::string(),
                         std::string("the step draws too little noise to gain by drawing less"));
  }
  return reasons;
}

}  // namespace

PerceptronMeasurer::PerceptronMeasurer(Request asked, const PerceptronBatch& batch,
                                       const Ranks& ranks, int64_t least_saving)
    : Measurer(std::move(asked)),
      batch_(batch),
      dense_reasons_(perceptron_dense_reasons(batch, request(), least_saving)) {
  keep_freed_memory();
  const bool dual = request().stencil.steps.empty();
#ifdef FWDGRAD_HAS_HIGHWAY
  const Sampler* sampler = Sampler::of(*request().directions);
  simd_ =
      sampler != nullptr && !request().outputs && simd_applies(batch, *sampler, request().stencil);
  if (simd_) {
    pass_ = simd_clean_pass(batch, dual && batch.activation != Activation::kRelu, ranks);
  }
#endif
  if (!simd_) {
    pass_ = dual || request().stencil.centred ? clean_pass(batch, dual) : first_layer_pass(batch);
  }
  if (dense_reasons_.front().empty()) {
    reduce(ranks);
  }
}

Measurement PerceptronMeasurer::measure(Members members, bool with_sums) {
  Measurement result = measure_slopes(members, with_sums);
  result.reduction = reduction_;
  result.dense_reasons = dense_reasons_;
  return result;
}

Measurement PerceptronMeasurer::measure_slopes(Members members, bool with_sums) {
#ifdef FWDGRAD_HAS_HIGHWAY
  if (simd_) {
    const Directions& directions = *request().directions;
    return simd_measure(batch_, pass_, Sampler::of(directions)->part(members.first, members.count),
                        directions.layout(), request().stencil);
  }
#endif
  AlgebraEvaluator evaluator(batch_, pass_, request().outputs);
  const int64_t passes = std::max<int64_t>(std::ssize(request().stencil.steps), 1);
  return measure_in_chunks(evaluator, members, with_sums,
                           chunk_size(passes * batch_.examples() * batch_.activation_bytes()));
}

void PerceptronMeasurer::reduce(const Ranks& ranks) {
  std::map<size_t, ReducedDraw> draws;
  for (size_t l = 0; l < batch_.layers(); ++l) {
    if (dense_reasons_[2 * l].empty()) {
      at::Tensor& input = pass_.noise_inputs[l];
      const ReducedDraw draw(input.narrow(1, 0, batch_.examples()).t());
      input = simd_ ? draw.padded_factor() : draw.factor().t();
      draws.emplace(l, draw);
    }
  }
  reduction_ =
      std::make_shared<PerceptronReduction>(*request().directions, std::move(draws), ranks);
  redirect(reduction_->directions);
}

}  // namespace fwdgrad::detail
