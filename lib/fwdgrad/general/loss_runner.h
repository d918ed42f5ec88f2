// Runs a closure many times as if it ran once.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "fwdgrad/core/objective.h"

namespace fwdgrad::detail {

/// Every run sees the same buffers and the same global random numbers, so all members of the
/// population share one dropout mask.
class LossRunner {
 public:
  /// `problems` is the shape that the loss must have.
  LossRunner(const Closure& loss, at::TensorList buffers, at::IntArrayRef problems,
             at::Device device);

  /// Returns the loss with each of `originals` replaced by its stand-in. Buffers are
  /// left as they were.
  at::Tensor run(at::TensorList originals = {}, at::TensorList stand_ins = {});

  /// Advances any buffers as one plain forward pass does.
  void commit();

 private:
  void rewind_generators();

  const Closure& loss_;
  at::TensorList buffers_;
  at::IntArrayRef problems_;
  bool stateful_;
  std::vector<std::pair<at::Generator, at::Tensor>> generator_states_;
};

}  // namespace fwdgrad::detail
