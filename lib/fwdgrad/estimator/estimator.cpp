#include "fwdgrad/estimator/estimator.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/nn/module.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "fwdgrad/estimator/noise_state.h"
#include "fwdgrad/estimator/sigma.h"
#include "fwdgrad/estimator/step.h"
#include "fwdgrad/estimator/told.h"
#include "fwdgrad/runtime/own_arithmetic.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace {

constexpr const char* kWhere = "fwdgrad::Estimator: ";
/// After so many steps in a row without a difference between the losses, a warning is given.
constexpr int64_t kTiedSteps = 10;

void add_to_grads(at::TensorList parameters, const Estimate& estimate) {
  if (estimate.gradients.empty() || detail::measured_nothing(estimate)) {
    return;
  }
  const at::NoGradGuard no_graph;
  const auto& gradients = estimate.gradients;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (std::ranges::binary_search(estimate.unreached, i)) {
      continue;
    }
    at::Tensor& grad = parameters[i].mutable_grad();
    if (grad.defined()) {
      grad.add_(gradients[i]);
    } else {
      // A copy, so that clipping or accumulating `.grad` leaves the returned estimate as it was.
      grad = at::empty_like(parameters[i]).copy_(gradients[i]);
    }
    if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(parameters[i])) {
      (*hook)(parameters[i]);
    }
  }
}

std::shared_ptr<detail::Model> model_of_module(const torch::nn::Module& module) {
  auto model =
      std::make_shared<detail::Model>(detail::Model{.buffers = detail::distinct(module.buffers())});
  for (const auto& parameter : module.named_parameters()) {
    model->name(parameter.value(), parameter.key());
  }
  return model;
}

std::shared_ptr<detail::Model> model_of_list(at::TensorList parameters) {
  auto model = std::make_shared<detail::Model>(detail::Model{.is_list = true});
  for (size_t place = 0; place < parameters.size(); ++place) {
    model->name(parameters[place], c10::str("parameter ", place));
  }
  return model;
}

ArchiveHeader header_for(at::TensorList parameters) {
  return {.name = "fwdgrad::Estimator", .shapes = describe_shapes(parameters)};
}

}  // namespace

Estimator::Estimator(std::shared_ptr<detail::Model> model, at::TensorList parameters,
                     const EstimatorOptions& options)
    : options_(options),
      parts_(std::make_shared<detail::Parts>(detail::Parts::of(options))),
      parameters_(detail::distinct(parameters)),
      model_(std::move(model)) {
  TORCH_CHECK_VALUE(
      !parameters_.empty(), kWhere,
      model_->is_list ? "the list of parameters is empty." : "the module has no parameters.",
      model_->script ? " One that was frozen has only constants." : "");
  if (std::holds_alternative<DefaultProbe>(options_.probe)) {
    options_.probe = Dual{};
  }
  all_trainable_ = model_->is_list && std::ranges::none_of(parameters_, &at::Tensor::requires_grad);
}

Estimator::Estimator(const torch::nn::Module& module, const EstimatorOptions& options)
    : Estimator(model_of_module(module), module.parameters(), options) {}

Estimator::Estimator(const torch::jit::Module& module, const EstimatorOptions& options)
    : Estimator(detail::model_of(module), detail::parameters_of(module), options) {}

Estimator::Estimator(const std::vector<at::Tensor>& parameters, const EstimatorOptions& options)
    : Estimator(model_of_list(parameters), parameters, options) {}

Estimate Estimator::estimate(const Objective& objective) {
  const detail::OwnArithmetic own_arithmetic;
  detail::Task task;
  Estimate result;
  const bool had_32_bits = !model_->habits_by_fingerprint.empty() && !model_->met_16_bits;
  detail::on_all_ranks(options_.sharding, [&] {
    task = detail::Task::of(*this, objective);
    result = detail::take_step(task);
  });
  chosen_sigma_ = task.chosen_sigma;
  // Rounding to 16 bits would swallow a sigma that was measured without it.
  chosen_sigma_.is_settled &= !(had_32_bits && model_->met_16_bits);
  end_step(result);
  detail::warn_of_loop(task, result.loop_reason);
  if (!result.shared_slope_reason.empty()) {
    model_->warn(c10::str(kWhere,
                          "the examples share one slope, which multiplies the variance by about "
                          "their number. The reason is that ",
                          result.shared_slope_reason, "."));
  }
  return result;
}

Estimate Estimator::backward(const Objective& objective) {
  Estimate result = estimate(objective);
  add_to_grads(trainable(), result);
  return result;
}

Candidates Estimator::ask() const {
  const detail::OwnArithmetic own_arithmetic;
  return Candidates(detail::ask(detail::Task::of(*this), step_, mark_));
}

Estimate Estimator::tell(const Candidates& candidates, const at::Tensor& losses) {
  const detail::OwnArithmetic own_arithmetic;
  const detail::Asked& asked = *candidates.asked_;
  TORCH_CHECK_VALUE(
      asked.asker == mark_ && asked.task.options.seed == options_.seed &&
          std::ranges::equal(asked.task.parameters, trainable(), &at::Tensor::is_same),
      "fwdgrad::Estimator::tell: the candidates are for another estimator, another seed or other "
      "parameters.");
  TORCH_CHECK_VALUE(asked.step == step_, "fwdgrad::Estimator::tell: the candidates are for step ",
                    asked.step, ", but this is step ", step_, ". Tell once for each ask.");
  detail::Task task = asked.task;
  task.rates = rates_;
  Estimate result = detail::take_step(task, *detail::told_variables(asked, losses));
  if (task.chooses_sigma && !chosen_sigma_.is_settled) {
    chosen_sigma_ = detail::sigma_after_tell(task, result);
  }
  end_step(result);
  add_to_grads(asked.task.parameters, result);
  return result;
}

void Estimator::end_step(const Estimate& estimate) {
  // Looking at the slopes waits for the device, so most steps look only after a tie.
  const bool looks = estimate.sigma > 0 && parts_->learner() == nullptr &&
                     (step_ % kTiedSteps == 0 || tied_steps_ > 0);
  ++step_;
  const at::Tensor& weights =
      estimate.coefficients.defined() ? estimate.coefficients : estimate.slopes;
  tied_steps_ = looks && weights.numel() > 0 && !weights.any().item<bool>() ? tied_steps_ + 1 : 0;
  // The loss may have become one that a measured sigma is too small for.
  chosen_sigma_.is_settled &= tied_steps_ != kTiedSteps / 2;
  if (tied_steps_ == kTiedSteps) {
    model_->warn(c10::str(kWhere, "the members' losses have tied for ", kTiedSteps,
                          " steps, so every slope is zero and nothing is learned. Unless this is "
                          "the optimum, raise sigma, which is ",
                          estimate.sigma, ", or use a loss that rewards partial progress."));
  }
}

Estimate Estimator::tell(const Candidates& candidates, const std::vector<double>& losses) {
  return tell(candidates, at::tensor(losses, at::kDouble));
}

std::shared_ptr<const Directions> Estimator::directions() const {
  TORCH_CHECK_VALUE(options_.perturb == Perturb::kWeights, kWhere,
                    "only weights have directions before there is a batch.");
  const detail::OwnArithmetic own_arithmetic;
  const auto task = detail::Task::of(*this);
  steps_shown_.insert(step_);
  return task.draw(task.weights);
}

void Estimator::set_sigma(double sigma) {
  const Probe before = std::exchange(options_.probe, detail::with_sigma(options_.probe, sigma));
  first_probe_ = first_probe_.value_or(before);
}

void Estimator::save(torch::serialize::OutputArchive& archive) const {
  const LearningNoise* learner = parts_->learner();
  header_for(parameters_).write(archive, /*format=*/2);
  if (first_probe_) {
    archive.write("sigma", c10::IValue(sigma()));
  }
  if (detail::lacks_sigma(options_.probe)) {
    archive.write("chosen_sigma", c10::IValue(chosen_sigma_.value));
    archive.write("sigma_is_settled", c10::IValue(chosen_sigma_.is_settled));
    archive.write("tied_steps", c10::IValue(tied_steps_));
  }
  archive.write("seed", c10::IValue(static_cast<int64_t>(options_.seed)));
  archive.write("step", c10::IValue(static_cast<int64_t>(step_)));
  if (options_.guess) {
    write_nested(archive, "guess", *options_.guess);
  }
  if (learner != nullptr) {
    detail::save_noise(archive, *learner);
  }
}

void Estimator::load(torch::serialize::InputArchive& archive) {
  header_for(parameters_).check(archive);
  c10::IValue seed;
  c10::IValue step;
  archive.read("seed", seed);
  archive.read("step", step);
  c10::IValue saved_sigma;
  bool has_sigma = archive.try_read("sigma", saved_sigma);
  const Probe first = first_probe_.value_or(options_.probe);
  detail::ChosenSigma chosen;
  c10::IValue tied_steps(0);
  if (c10::IValue value; archive.try_read("chosen_sigma", value)) {
    chosen.value = detail::sigma_of(Antithetic{.sigma = value.toDouble()});
    archive.read("sigma_is_settled", value);
    chosen.is_settled = value.toBool();
    archive.read("tied_steps", tied_steps);
  } else if (!has_sigma && detail::lacks_sigma(first) && step.toInt() != 0) {
    // A run that was saved without a chosen sigma has been taking the usual one, and keeps it.
    has_sigma = true;
    saved_sigma = kUsualSigma;
  }
  const Probe probe = has_sigma ? detail::with_sigma(first, saved_sigma.toDouble()) : first;
  torch::serialize::InputArchive nested;
  const bool has_guess = archive.try_read("guess", nested);
  TORCH_CHECK_VALUE(has_guess == (options_.guess != nullptr), kWhere,
                    has_guess ? "the file holds a guess, but this estimator has none."
                              : "this estimator has a guess, but the file holds none.");
  detail::load_noise(archive, parts_->learner(), [&] {
    if (has_guess) {
      options_.guess->load(nested);
    }
  });
  options_.probe = probe;
  chosen_sigma_ = chosen;
  tied_steps_ = tied_steps.toInt();
  first_probe_ = has_sigma ? std::optional(first) : std::nullopt;
  options_.seed = static_cast<uint64_t>(seed.toInt());
  step_ = static_cast<uint64_t>(step.toInt());
}

std::vector<at::Tensor> Estimator::trainable() const {
  std::vector<at::Tensor> result;
  for (const auto& parameter : parameters_) {
    if ((all_trainable_ || parameter.requires_grad()) && parameter.numel() > 0) {
      TORCH_CHECK_VALUE(parameter.is_floating_point(), kWhere,
                        "parameters must be real floating-point tensors, but ",
                        model_->name_of(parameter), " is ", parameter.scalar_type(), ".");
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
