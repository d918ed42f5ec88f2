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
  LossRunner(const Closure& loss, at::TensorList buffers, at::Device device);

  /// Returns the loss, as a scalar, with each of `originals` replaced by its stand-in. Buffers are
  /// left as they were.
  at::Tensor run(at::TensorList originals = {}, at::TensorList stand_ins = {});

  /// Advances any buffers as one plain forward pass does.
  void commit();

 private:
  void rewind_generators();

  const Closure& loss_;
  at::TensorList buffers_;
  bool stateful_;
  std::vector<std::pair<at::Generator, at::Tensor>> generator_states_;
};

}  // namespace fwdgrad::detail
