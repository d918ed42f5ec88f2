// Runs a closure many times as if it ran once.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "fwdgrad/backends/torch/interposer.h"
#include "fwdgrad/core/generator_states.h"
#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Serves one step. Every run sees the same buffers and the same global random numbers, so all
/// members of the population share one dropout mask. From its first run until it is destroyed,
/// runners on other threads wait.
class LossRunner {
 public:
  /// `loss` is what `commit` runs. A `rehearsal` leaves the buffers and the global generators as it
  /// found them.
  LossRunner(const Closure& loss, at::TensorList buffers, at::Device device, bool rehearsal = false)
      : loss_(loss), buffers_(buffers), device_(device), rehearsal_(rehearsal) {}
  ~LossRunner();

  /// Runs `closure` under an interposer that `prepare` has set up. Buffers are left as they were.
  at::Tensor run(const Closure& closure, const std::function<void(Interposer&)>& prepare = {});

  /// If there has been a run, advances any buffers as one plain forward pass does.
  void commit();

 private:
  const Closure& loss_;
  at::TensorList buffers_;
  at::Device device_;
  bool rehearsal_;
  /// Whether a run has been kept from changing something.
  bool stateful_ = false;
  std::unique_lock<std::recursive_mutex> turn_;
  /// As the first run found them.
  std::optional<GeneratorStates> generators_;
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
