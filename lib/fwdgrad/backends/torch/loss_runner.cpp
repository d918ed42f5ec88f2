#include "fwdgrad/backends/torch/loss_runner.h"

#include <torch/csrc/jit/runtime/graph_executor.h>

namespace fwdgrad::detail {
namespace {

/// Only one thread may run closures at a time, because LibTorch's dual level, its choice of kernels
/// and its global generators all belong to the whole process.
std::recursive_mutex& turns() {
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

LossRunner::~LossRunner() {
  if (rehearsal_ && generators_) {
    generators_->restore();
  }
}

at::Tensor LossRunner::run(const Closure& closure,
                           const std::function<void(Interposer&)>& prepare) {
  if (generators_) {
    generators_->restore();
  } else {
    turn_ = std::unique_lock(turns());
    generators_ = GeneratorStates({device_});
  }
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  Interposer interposer;
  for (const auto& buffer : buffers_) {
    interposer.substitute(buffer, buffer.clone());
  }
  if (prepare) {
    prepare(interposer);
  }
  for (Tap* tap : interposer.taps) {
    tap->start();
  }
  const at::Tensor loss = closure();
  for (Tap* tap : interposer.taps) {
    tap->finish();
  }
  stateful_ |= interposer.held_statistics || !buffers_.empty();
  TORCH_CHECK_VALUE(loss.defined(), "fwdgrad::Estimator: the loss is an undefined tensor.");
  // A copy, as the closure may return a parameter, or a tensor that it overwrites on the next run.
  return loss.clone();
}

void LossRunner::commit() {
  if (stateful_ && generators_ && !rehearsal_) {
    const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
    generators_->restore();
    loss_();
  }
}

at::Tensor Probed::operator()(at::TensorList stand_ins) const {
  return with([&](Interposer& interposer) {
    for (size_t i = 0; i < stand_ins.size(); ++i) {
      interposer.probe(tensors[i], [&stand_in = stand_ins[i]] { return stand_in; });
    }
  });
}

at::Tensor Probed::with(const std::function<void(Interposer&)>& prepare) const {
  const auto loss = runner.run(closure, [&](Interposer& interposer) {
    if (tap != nullptr) {
      interposer.taps.push_back(tap);
    }
    prepare(interposer);
  });
  TORCH_CHECK_VALUE(!shape.empty() || loss.numel() == 1,
                    "fwdgrad::Estimator: the loss must be a scalar, but has shape ", loss.sizes(),
                    ". Take its mean or its sum, or set problem_dims for independent problems.");
  TORCH_CHECK_VALUE(shape.empty() || loss.sizes() == shape,
                    "fwdgrad::Estimator: there must be a loss for each problem, of shape ",
                    at::IntArrayRef(shape), ", but it has shape ", loss.sizes(), ".");
  return loss.reshape(shape);
}

}  // namespace fwdgrad::detail
