// The fast paths know only what the interposer sees of a closure. An audit looks for what they
// would miss, by comparing plain runs. It takes two to five of those, once for each fingerprint.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "fwdgrad/trace/interposer.h"

namespace fwdgrad::detail {

struct Audit {
  /// Runs the loss under an interposer that its argument has set up, and undoes what it changed.
  std::function<at::Tensor(const std::function<void(Interposer&)>&)> run;
  /// As the step's runs have left it.
  const StepState& step;
  /// The bytes that copies of the parameters may take. One copy is made in any case.
  int64_t room = 0;

  /// Throws if a hook would change the gradient in a tensor that the closure computes.
  void refuse_gradient_hooks() const;

  /// Moves the parameters once through stand-ins and once in themselves, and returns whether the
  /// losses differ. They do if another thread reads a parameter, or a kernel reads its memory.
  /// Unless `also_read`, it moves only the parameters that no operator has read.
  [[nodiscard]] bool finds_unseen_reads(bool also_read) const;

  /// Throws if the loss depends on a parameter that no operator has read, through an array or a
  /// pointer from before the step. No member of ES would reach that memory.
  void refuse_earlier_pointers() const;
};

}  // namespace fwdgrad::detail
