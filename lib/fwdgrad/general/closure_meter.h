// The torch backend: measures slopes of any closure with LibTorch's own operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <string>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/core/sweep.h"
#include "fwdgrad/general/loss_runner.h"

namespace fwdgrad::detail {

struct ClosureProblem {
  const Closure& loss;
  at::TensorList parameters{};
  at::TensorList buffers{};
  /// The shape of the loss.
  at::IntArrayRef problems{};
  /// Whether to try a chunk of members in one pass before falling back to a loop.
  bool batched = true;
};

/// Serves one step. Meters on other threads wait until it is destroyed.
class ClosureMeter {
 public:
  explicit ClosureMeter(const ClosureProblem& problem);

  Measurement measure(const Directions& directions, const Stencil& stencil, int64_t chunk_size);

  /// The loss with `weights` in place of the parameters.
  at::Tensor loss_at(at::TensorList weights) { return runner_.run(parameters_, weights); }

  /// Advances any buffers as one plain forward pass does.
  void commit() { runner_.commit(); }

  /// Why members were evaluated one at a time. Empty if they were not.
  [[nodiscard]] const std::string& loop_reason() const { return loop_reason_; }

 private:
  std::unique_lock<std::recursive_mutex> turn_;
  at::TensorList parameters_;
  bool batched_;
  LossRunner runner_;
  std::string loop_reason_;
};

}  // namespace fwdgrad::detail
