// LibTorch hands out random numbers in the order in which a tensor lies in memory, but a batched
// pass goes by its indices. Dropout on a transposed tensor would so get two masks from one seed.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/operators/operator_facts.h"

namespace fwdgrad::detail {

/// Serves one step. Every run takes the order of memory that the first found.
class RandomOrder {
 public:
  void start_run() { next_ = 0; }

  /// Calls an operator of the kind `kRandomEntries` or `kRandomFill`.
  void call(const c10::OperatorHandle& op, const OperatorFacts& facts, torch::jit::Stack* stack);

 private:
  /// For each call in a run, its tensor's dimensions from the longest stride to the shortest.
  std::vector<std::vector<int64_t>> orders_;
  size_t next_ = 0;
};

}  // namespace fwdgrad::detail
