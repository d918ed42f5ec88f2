#include "fwdgrad/estimator/instrument.h"

#include <algorithm>

#include "fwdgrad/fused/measure_perceptron.h"

namespace fwdgrad::detail {
namespace {

/// Returns why the fused backend cannot answer, or null if it can.
const char* fused_obstacle(const PerceptronBatch* batch, at::TensorList parameters,
                           const Layout& layout) {
  if (batch == nullptr) {
    return "a closure hides the layers; pass mlp->cross_entropy(inputs, labels)";
  }
  for (const auto& parameter : parameters) {
    const auto same = [&](const at::Tensor& other) { return other.is_same(parameter); };
    // The objective's inputs are already computed, so nothing upstream of them can be probed.
    TORCH_CHECK_VALUE(std::ranges::any_of(batch->parameters, same),
                      "fwdgrad::Estimator: a parameter of shape ", parameter.sizes(),
                      " is not in the Mlp that made this objective, so the loss cannot depend on "
                      "it. To train several modules together, pass a closure that runs them all.");
  }
  if (!std::ranges::equal(batch->parameters, parameters, &at::Tensor::is_same)) {
    return "the trainable parameters are not all of the Mlp's, in its order";
  }
  if (!layout.problems.empty()) {
    return "an Mlp is one problem, but problem_dims is not 0";
  }
  const auto dtype = batch->inputs.scalar_type();
  return dtype == at::kFloat || dtype == at::kDouble ? nullptr
                                                     : "the Mlp is neither float32 nor float64";
}

}  // namespace

Instrument::Instrument(const Closure& loss, const PerceptronBatch* batch, at::TensorList parameters,
                       at::TensorList buffers, const EstimatorOptions& options)
    : options_(options),
      layout_(Layout::of(parameters, options.problem_dims)),
      probe_(stencil_of(options.probe)),
      problem_{.loss = loss,
               .parameters = parameters,
               .buffers = buffers,
               .problems = layout_.problems,
               .batched = options.batched} {
  const char* obstacle = fused_obstacle(batch, parameters, layout_);
  TORCH_CHECK_VALUE(options.backend != Backend::kFused || obstacle == nullptr,
                    "fwdgrad::Estimator: the fused backend does not apply: ", obstacle,
                    ". Backend::kAuto falls back to the torch backend.");
  if (options.backend != Backend::kTorch && obstacle == nullptr) {
    fused_ = batch;
  }
}

int64_t Instrument::chunk_size() const { return layout_.members_per_chunk(options_.chunk_size); }

at::Tensor Instrument::position() const { return layout_.join(problem_.parameters); }

Measurement Instrument::measure(const Sampler& sampler) {
  if (fused_ == nullptr) {
    return measure(*sampler.directions(layout_), probe_);
  }
  result_.backend = Backend::kFused;
  // A guess's slopes depend on the noise that the reduced draw leaves out.
  result_.reduced_draw =
      options_.reduced_draw && !options_.guess && reduced_draw_applies(*fused_, sampler);
  return measure_perceptron(*fused_, sampler, probe_, result_.reduced_draw, options_.chunk_size);
}

Measurement Instrument::measure(const Directions& directions, const Stencil& stencil) {
  if (fused_ == nullptr) {
    return closure().measure(directions, stencil, chunk_size());
  }
  result_.backend = Backend::kFused;
  return measure_perceptron(*fused_, directions, stencil, chunk_size());
}

at::Tensor Instrument::loss_at(const at::Tensor& position) {
  return closure().loss_at(layout_.cast(layout_.split(position)));
}

Estimate Instrument::finish(std::vector<at::Tensor> gradients, const at::Tensor& loss,
                            const at::Tensor& slopes) {
  if (closure_) {
    closure_->commit();
    result_.loop_reason = closure_->loop_reason();
  }
  result_.gradients = layout_.cast(std::move(gradients));
  result_.loss = loss;
  result_.slopes = slopes.movedim(0, -1);
  return std::move(result_);
}

ClosureMeter& Instrument::closure() { return closure_ ? *closure_ : closure_.emplace(problem_); }

}  // namespace fwdgrad::detail
