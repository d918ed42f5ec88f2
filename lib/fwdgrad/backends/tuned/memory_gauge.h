// Measures how much memory the activations of a closure take.
#pragma once

#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <vector>

#include "fwdgrad/backends/torch/tap.h"

namespace fwdgrad::detail {

/// Counts the results of operators for as long as they live, but not an operator's own workspace.
class MemoryGauge final : public Tap {
 public:
  void see(const Call& call) override;

  /// The most bytes that were alive at once.
  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t bytes;
  };

  std::vector<Block> blocks_;
  /// Of `blocks_`, some of which may have been freed.
  int64_t bytes_ = 0;
  int64_t peak_ = 0;
};

}  // namespace fwdgrad::detail
