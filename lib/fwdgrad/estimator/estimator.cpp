#include "fwdgrad/estimator/estimator.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <unordered_set>

#include "fwdgrad/directions/sampler.h"
#include "fwdgrad/fused/measure_perceptron.h"
#include "fwdgrad/general/measure_closure.h"

namespace fwdgrad {
namespace {

constexpr const char* kWhere = "fwdgrad::Estimator: ";
/// A member's number is one word of a Philox counter.
constexpr int64_t kMaxPopulation = int64_t{1} << 32;

const EstimatorOptions& checked(const EstimatorOptions& options) {
  TORCH_CHECK_VALUE(options.population >= 1 && options.population <= kMaxPopulation, kWhere,
                    "population must be from 1 to 2^32, but is ", options.population, ".");
  TORCH_CHECK_VALUE(options.chunk_size >= 0, kWhere,
                    "chunk_size must be positive, or 0 to choose one, but is ", options.chunk_size,
                    ".");
  detail::stencil_of(options.probe);
  return options;
}

/// Modules list a shared tensor once for each use, and some list undefined ones.
std::vector<at::Tensor> distinct(const std::vector<at::Tensor>& tensors) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::vector<at::Tensor> result;
  std::ranges::copy_if(tensors, std::back_inserter(result), [&](const at::Tensor& tensor) {
    return tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return result;
}

detail::Sampler sampler_for(const EstimatorOptions& options, uint64_t step) {
  return {.distribution = options.distribution,
          .population = options.population,
          .key = detail::Key{options.seed}.fold(detail::Purpose::kDirections).fold(step)};
}

/// Returns why the fused backend cannot answer, or null if it can.
const char* fused_obstacle(const detail::PerceptronBatch* batch, at::TensorList parameters) {
  if (batch == nullptr) {
    return "a closure hides the layers; pass mlp->cross_entropy(inputs, labels)";
  }
  for (const auto& parameter : parameters) {
    const auto same = [&](const at::Tensor& other) { return other.is_same(parameter); };
    // The objective's inputs are already computed, so nothing upstream of them can be probed.
    TORCH_CHECK_VALUE(std::ranges::any_of(batch->parameters, same), kWhere, "a parameter of shape ",
                      parameter.sizes(),
                      " is not in the Mlp that made this objective, so the loss cannot depend on "
                      "it. To train several modules together, pass a closure that runs them all.");
  }
  if (!std::ranges::equal(batch->parameters, parameters, &at::Tensor::is_same)) {
    return "the trainable parameters are not all of the Mlp's, in its order";
  }
  const auto dtype = batch->inputs.scalar_type();
  return dtype == at::kFloat || dtype == at::kDouble ? nullptr
                                                     : "the Mlp is neither float32 nor float64";
}

/// Turns sums over the members into means over those that did not fail.
void take_mean(detail::Measurement measurement, at::TensorList parameters, Estimate& estimate) {
  const auto& slopes = measurement.slopes;
  const auto count = slopes.eq(detail::usable(slopes)).sum().clamp_min_(1);
  for (size_t i = 0; i < parameters.size(); ++i) {
    estimate.gradients.push_back(measurement.sums[i].div(count).to(parameters[i].scalar_type()));
  }
  estimate.loss = std::move(measurement.loss);
  estimate.slopes = std::move(measurement.slopes);
}

}  // namespace

Estimator::Estimator(const torch::nn::Module& module, const EstimatorOptions& options)
    : options_(checked(options)),
      parameters_(distinct(module.parameters())),
      buffers_(distinct(module.buffers())) {
  TORCH_CHECK_VALUE(!parameters_.empty(), kWhere, "the module has no parameters.");
}

Estimator::Estimator(const std::vector<at::Tensor>& parameters, const EstimatorOptions& options)
    : options_(checked(options)),
      parameters_(distinct(parameters)),
      all_trainable_(std::ranges::none_of(parameters_, &at::Tensor::requires_grad)) {
  TORCH_CHECK_VALUE(!parameters_.empty(), kWhere, "the list of parameters is empty.");
}

Estimate Estimator::estimate(const Objective& objective) {
  TORCH_CHECK(!c10::InferenceMode::is_enabled(), kWhere,
              "cannot run under InferenceMode, which drops tangents. Use NoGradGuard.");
  const at::NoGradGuard no_graph;
  const auto parameters = trainable();
  const auto sampler = sampler_for(options_, step_);
  const auto stencil = detail::stencil_of(options_.probe);
  const char* obstacle = fused_obstacle(objective.perceptron_.get(), parameters);
  TORCH_CHECK_VALUE(options_.backend != Backend::kFused || obstacle == nullptr, kWhere,
                    "the fused backend does not apply: ", obstacle,
                    ". Backend::kAuto falls back to the torch backend.");

  Estimate result;
  if (options_.backend != Backend::kTorch && obstacle == nullptr) {
    const auto& batch = *objective.perceptron_;
    result.backend = Backend::kFused;
    result.reduced_draw = options_.reduced_draw && detail::reduced_draw_applies(batch, sampler);
    take_mean(detail::measure_perceptron(batch, sampler, stencil, result.reduced_draw,
                                         options_.chunk_size),
              parameters, result);
  } else {
    const auto layout = detail::Layout::of(parameters);
    auto [measurement, loop_reason] = detail::measure_closure(
        {.loss = objective.loss_,
         .parameters = parameters,
         .buffers = buffers_,
         .batched = options_.batched},
        *sampler.directions(layout), stencil,
        options_.chunk_size > 0 ? options_.chunk_size : layout.members_per_chunk());
    result.loop_reason = std::move(loop_reason);
    take_mean(std::move(measurement), parameters, result);
  }
  ++step_;
  return result;
}

Estimate Estimator::backward(const Objective& objective) {
  Estimate result = estimate(objective);
  const at::NoGradGuard no_graph;
  const auto parameters = trainable();
  for (size_t i = 0; i < parameters.size(); ++i) {
    at::Tensor& grad = parameters[i].mutable_grad();
    if (grad.defined()) {
      grad.add_(result.gradients[i]);
    } else {
      // A copy, so that clipping or accumulating `.grad` leaves the returned estimate as it was.
      grad = at::empty_like(parameters[i]).copy_(result.gradients[i]);
    }
  }
  return result;
}

std::shared_ptr<const Directions> Estimator::directions() const {
  return sampler_for(options_, step_).directions(detail::Layout::of(trainable()));
}

std::vector<at::Tensor> Estimator::trainable() const {
  std::vector<at::Tensor> result;
  for (const auto& parameter : parameters_) {
    if ((all_trainable_ || parameter.requires_grad()) && parameter.numel() > 0) {
      TORCH_CHECK_VALUE(parameter.is_floating_point(), kWhere,
                        "parameters must be real floating-point tensors, but one is ",
                        parameter.scalar_type(), ".");
      TORCH_CHECK_VALUE(result.empty() || parameter.device() == result.front().device(), kWhere,
                        "parameters must be on one device, but are on ", result.front().device(),
                        " and ", parameter.device(), ".");
      result.push_back(parameter);
    }
  }
  TORCH_CHECK_VALUE(!result.empty(), kWhere, "every parameter is frozen or empty.");
  return result;
}

}  // namespace fwdgrad
