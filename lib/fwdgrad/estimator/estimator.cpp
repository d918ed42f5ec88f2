#include "fwdgrad/estimator/estimator.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>

#include "fwdgrad/estimator/guided.h"

namespace fwdgrad {
namespace {

constexpr const char* kWhere = "fwdgrad::Estimator: ";
/// A member's number is one word of a Philox counter.
constexpr int64_t kMaxPopulation = int64_t{1} << 32;

EstimatorOptions checked(const EstimatorOptions& options) {
  TORCH_CHECK_VALUE(options.population >= 1 && options.population <= kMaxPopulation, kWhere,
                    "population must be from 1 to 2^32, but is ", options.population, ".");
  TORCH_CHECK_VALUE(options.chunk_size >= 0, kWhere,
                    "chunk_size must be positive, or 0 to choose one, but is ", options.chunk_size,
                    ".");
  TORCH_CHECK_VALUE(options.problem_dims >= 0, kWhere, "problem_dims must not be negative, but is ",
                    options.problem_dims, ".");
  detail::stencil_of(options.probe);

  const auto& use = options.guess_use;
  TORCH_CHECK_VALUE(options.guess || std::holds_alternative<ControlVariate>(use), kWhere,
                    "guess_use is set, but there is no guess.");
  const auto* best_step = std::get_if<BestStepAlongGuess>(&use);
  TORCH_CHECK_VALUE(
      best_step == nullptr || (std::isfinite(best_step->sigma) && best_step->sigma > 0),
      "fwdgrad::BestStepAlongGuess: sigma must be finite and positive, but is ", best_step->sigma,
      ".");
  const bool along_guess = best_step != nullptr || std::holds_alternative<AlongGuess>(use);
  TORCH_CHECK_VALUE(!along_guess || !std::holds_alternative<Plain>(options.probe), kWhere,
                    "Plain gives slopes only on average over random directions. Along a guess, use "
                    "Dual, Antithetic or OneSided.");
  return options;
}

detail::Sampler sampler_for(const EstimatorOptions& options, uint64_t step) {
  return {.distribution = options.distribution,
          .population = options.population,
          .key = detail::Key{options.seed}.fold(detail::Purpose::kDirections).fold(step)};
}

/// The mean of d_s e_s over the members that did not fail.
Estimate plain_estimate(detail::Instrument& instrument, const detail::Sampler& sampler) {
  const auto measured = instrument.measure(sampler);
  const auto count = detail::count_usable(measured.slopes).clamp_min_(1);
  std::vector<at::Tensor> means;
  for (const auto& sum : measured.sums) {
    means.push_back(sum.div(detail::per_problem(count, sum)));
  }
  return instrument.finish(std::move(means), measured.loss, measured.slopes);
}

detail::ArchiveHeader header_for(at::TensorList parameters) {
  return {.name = "fwdgrad::Estimator", .shapes = detail::describe_shapes(parameters)};
}

}  // namespace

Estimator::Estimator(const torch::nn::Module& module, const EstimatorOptions& options)
    : options_(checked(options)),
      parameters_(detail::distinct(module.parameters())),
      buffers_(detail::distinct(module.buffers())) {
  TORCH_CHECK_VALUE(!parameters_.empty(), kWhere, "the module has no parameters.");
}

Estimator::Estimator(const std::vector<at::Tensor>& parameters, const EstimatorOptions& options)
    : options_(checked(options)),
      parameters_(detail::distinct(parameters)),
      all_trainable_(std::ranges::none_of(parameters_, &at::Tensor::requires_grad)) {
  TORCH_CHECK_VALUE(!parameters_.empty(), kWhere, "the list of parameters is empty.");
}

Estimate Estimator::estimate(const Objective& objective) {
  TORCH_CHECK(!c10::InferenceMode::is_enabled(), kWhere,
              "cannot run under InferenceMode, which drops tangents. Use NoGradGuard.");
  const at::NoGradGuard no_graph;
  const auto parameters = trainable();
  const auto sampler = sampler_for(options_, step_);
  detail::Instrument instrument(objective.loss_, objective.perceptron_.get(), parameters, buffers_,
                                options_);
  Estimate result = options_.guess ? detail::guided_estimate(instrument, sampler, *options_.guess,
                                                             options_.guess_use)
                                   : plain_estimate(instrument, sampler);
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
  return sampler_for(options_, step_)
      .directions(detail::Layout::of(trainable(), options_.problem_dims));
}

void Estimator::save(torch::serialize::OutputArchive& archive) const {
  header_for(parameters_).write(archive);
  archive.write("seed", c10::IValue(static_cast<int64_t>(options_.seed)));
  archive.write("step", c10::IValue(static_cast<int64_t>(step_)));
  if (options_.guess) {
    torch::serialize::OutputArchive nested(archive.compilation_unit());
    options_.guess->save(nested);
    archive.write("guess", nested);
  }
}

void Estimator::load(torch::serialize::InputArchive& archive) {
  header_for(parameters_).check(archive);
  c10::IValue seed;
  c10::IValue step;
  archive.read("seed", seed);
  archive.read("step", step);
  torch::serialize::InputArchive nested;
  const bool has_guess = archive.try_read("guess", nested);
  TORCH_CHECK_VALUE(has_guess == (options_.guess != nullptr), kWhere,
                    has_guess ? "the file holds a guess, but this estimator has none."
                              : "this estimator has a guess, but the file holds none.");
  if (has_guess) {
    options_.guess->load(nested);
  }
  options_.seed = static_cast<uint64_t>(seed.toInt());
  step_ = static_cast<uint64_t>(step.toInt());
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

torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                            const Estimator& estimator) {
  estimator.save(archive);
  return archive;
}

torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                           Estimator& estimator) {
  estimator.load(archive);
  return archive;
}

}  // namespace fwdgrad
