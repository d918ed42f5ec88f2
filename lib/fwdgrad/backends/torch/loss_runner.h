// Runs a closure many times as if it ran once.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>
#include <vector>

#include "fwdgrad/backends/torch/interposer.h"
#include "fwdgrad/core/generator_states.h"
#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Serves one step. Every run sees the same buffers and the same global random numbers, so all
/// members of the population share one dropout mask. Runners on other threads wait until it is
/// destroyed.
class LossRunner {
 public:
  /// `loss` is what `commit` runs.
  LossRunner(const Closure& loss, at::TensorList buffers, at::Device device);

  /// Runs `closure` under an interposer that `prepare` has set up. Buffers are left as they were.
  at::Tensor run(const Closure& closure, const std::function<void(Interposer&)>& prepare = {});

  /// Advances any buffers as one plain forward pass does.
  void commit();

  /// Returns the global generators to where they were at the start.
  void rewind() { generators_.restore(); }

 private:
  std::unique_lock<std::recursive_mutex> turn_;
  const Closure& loss_;
  at::TensorList buffers_;
  bool stateful_;
  GeneratorStates generators_;
};

/// Some tensors, and a closure that depends on them.
struct Probed {
  LossRunner& runner;
  Closure closure;
  at::TensorList tensors{};
  /// The shape of what the closure returns. If it is empty, any one value will do.
  std::vector<int64_t> shape{};
  Tap* tap = nullptr;

  /// Runs the closure with each of `tensors` replaced by its stand-in, if any are given.
  at::Tensor operator()(at::TensorList stand_ins = {}) const;
  at::Tensor with(const std::function<void(Interposer&)>& prepare) const;
};

}  // namespace fwdgrad::detail
