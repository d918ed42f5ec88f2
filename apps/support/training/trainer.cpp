#include "apps/support/training/trainer.h"

#include <torch/serialize/archive.h>

#include <bit>

#include "apps/support/training/presets.h"
#include "fwdgrad/objectives/mlp.h"

namespace fwdgrad::apps {
namespace {

detail::Key directions_key(const Protocol& protocol, const Run& run) {
  return shared_key(protocol, run)
      .fold(detail::Purpose::kRun)
      .fold(traits(run.method).id)
      .fold(run.population)
      .fold(run.width)
      .fold(std::bit_cast<uint64_t>(run.learning_rate));
}

template <typename Part>
void load_part(torch::serialize::InputArchive& archive, const char* name, Part& part) {
  torch::serialize::InputArchive nested;
  archive.read(name, nested);
  part.load(nested);
}

}  // namespace

detail::Key shared_key(const Protocol& protocol, const Run& run) {
  return detail::Key{protocol.seed}.fold(run.repeat);
}

Trainer::Trainer(const Protocol& protocol, const Run& run, const Architecture& architecture,
                 const Sharding& sharding)
    : network_(architecture.build(
          run.width,
          shared_key(protocol, run).fold(detail::Purpose::kWeights).fold(run.width).value)),
      optimizer_(make_optimizer(protocol.optimizer, network_.module->parameters(),
                                run.learning_rate, protocol.beta)) {
  if (run.method == Method::kBackprop) {
    return;
  }
  auto options = estimator_options(protocol, run, architecture.size(run.width),
                                   directions_key(protocol, run).value);
  options.sharding = sharding;
  if (network_.script != nullptr) {
    estimator_.emplace(*network_.script, options);
  } else {
    estimator_.emplace(*network_.module, options);
  }
}

Objective Trainer::objective_of(const at::Tensor& inputs, const at::Tensor& labels) const {
  if (const auto* mlp = network_.module->as<MlpImpl>()) {
    return mlp->cross_entropy(inputs, labels);
  }
  return Objective::cross_entropy([this, inputs] { return network_.logits(inputs); }, labels);
}

Estimate Trainer::step(const at::Tensor& inputs, const at::Tensor& labels) {
  optimizer_->zero_grad();
  const auto objective = objective_of(inputs, labels);
  Estimate estimate;
  if (estimator_) {
    estimate = estimator_->backward(objective);
  } else {
    const auto loss = objective();
    loss.backward();
    estimate.loss = loss.detach();
  }
  optimizer_->step();
  return estimate;
}

std::optional<Diagnosis> Trainer::diagnose(const at::Tensor& inputs, const at::Tensor& labels,
                                           int64_t samples) const {
  if (!estimator_) {
    return std::nullopt;
  }
  try {
    return fwdgrad::diagnose(*estimator_, objective_of(inputs, labels), {.samples = samples});
  } catch (const c10::ValueError&) {
    return std::nullopt;  // The gradient is zero or not finite. A step reports any other fault.
  }
}

void Trainer::set_learning_rate(double rate) {
  optimizer_->param_groups().front().options().set_lr(rate);
}

void Trainer::save(torch::serialize::OutputArchive& archive) const {
  for (size_t i = 0; i < network_.state.size(); ++i) {
    archive.write("tensor" + std::to_string(i), network_.state[i].second.detach(),
                  /*is_buffer=*/true);
  }
  write_nested(archive, "optimizer", *optimizer_);
  if (estimator_) {
    write_nested(archive, "estimator", *estimator_);
  }
}

void Trainer::load(torch::serialize::InputArchive& archive) {
  for (size_t i = 0; i < network_.state.size(); ++i) {
    at::Tensor saved;
    archive.read("tensor" + std::to_string(i), saved, /*is_buffer=*/true);
    network_.state[i].second.detach().copy_(saved);
  }
  load_part(archive, "optimizer", *optimizer_);
  if (estimator_) {
    load_part(archive, "estimator", *estimator_);
  }
}

}  // namespace fwdgrad::apps
