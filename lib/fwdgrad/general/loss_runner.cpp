#include "fwdgrad/general/loss_runner.h"

#include <ATen/Context.h>

#include <mutex>

#include "fwdgrad/general/interposer.h"

namespace fwdgrad::detail {

LossRunner::LossRunner(const Closure& loss, at::TensorList buffers, at::Device device)
    : loss_(loss), buffers_(buffers), stateful_(!buffers.empty()) {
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
  Interposer interposer;
  for (const auto& buffer : buffers_) {
    interposer.substitute(buffer, buffer.clone());
  }
  for (size_t i = 0; i < originals.size(); ++i) {
    interposer.substitute(originals[i], stand_ins[i]);
  }
  const at::Tensor loss = loss_();
  stateful_ |= interposer.held_statistics;
  TORCH_CHECK_VALUE(loss.defined(), "fwdgrad::Estimator: the loss is an undefined tensor.");
  TORCH_CHECK_VALUE(loss.numel() == 1,
                    "fwdgrad::Estimator: the loss must be a scalar, but has shape ", loss.sizes(),
                    ". Take its mean or its sum.");
  // A copy, as the closure may return a parameter, or a tensor that it overwrites on the next run.
  return loss.reshape({}).clone();
}

void LossRunner::commit() {
  if (stateful_) {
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
