#include "fwdgrad/general/loss_runner.h"

#include <ATen/Context.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <mutex>

#include "fwdgrad/general/interposer.h"

namespace fwdgrad::detail {

LossRunner::LossRunner(const Closure& loss, at::TensorList buffers, at::IntArrayRef problems,
                       at::Device device)
    : loss_(loss), buffers_(buffers), problems_(problems), stateful_(!buffers.empty()) {
  const auto remember = [&](at::Device owner) {
    at::Generator generator = at::globalContext().defaultGenerator(owner);
    const std::scoped_lock lock(generator.mutex());
    generator_states_.emplace_back(generator, generator.get_state());
  };
  remember(at::kCPU);
  if (!device.is_cpu()) {
    remember(device);
  }
}

at::Tensor LossRunner::run(at::TensorList originals, at::TensorList stand_ins) {
  rewind_generators();
  // TorchScript's optimised graphs drop tangents without a word.
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  Interposer interposer;
  for (const auto& buffer : buffers_) {
    interposer.substitute(buffer, buffer.clone());
  }
  for (size_t i = 0; i < originals.size(); ++i) {
    interposer.probe(originals[i], stand_ins[i]);
  }
  const at::Tensor loss = loss_();
  stateful_ |= interposer.held_statistics;
  TORCH_CHECK_VALUE(loss.defined(), "fwdgrad::Estimator: the loss is an undefined tensor.");
  TORCH_CHECK_VALUE(!problems_.empty() || loss.numel() == 1,
                    "fwdgrad::Estimator: the loss must be a scalar, but has shape ", loss.sizes(),
                    ". Take its mean or its sum, or set problem_dims for independent problems.");
  TORCH_CHECK_VALUE(problems_.empty() || loss.sizes() == problems_,
                    "fwdgrad::Estimator: there must be a loss for each problem, of shape ",
                    problems_, ", but it has shape ", loss.sizes(), ".");
  // A copy, as the closure may return a parameter, or a tensor that it overwrites on the next run.
  return loss.reshape(problems_).clone();
}

void LossRunner::commit() {
  if (stateful_) {
    const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
    rewind_generators();
    loss_();
  }
}

void LossRunner::rewind_generators() {
  for (auto& [generator, state] : generator_states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace fwdgrad::detail
