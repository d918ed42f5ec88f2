// The torch backend: measures slopes of any closure with LibTorch's own operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/sweep.h"

namespace fwdgrad::detail {

/// Serves one step.
class ClosureMeter {
 public:
  /// Unless `batched` is off, it tries a chunk of members in one pass before it falls back to a
  /// loop.
  ClosureMeter(Probed loss, bool batched, Chunking chunking);

  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add = add_weighted);

  [[nodiscard]] const Probed& loss() const { return loss_; }

  /// Why members were evaluated one at a time. Empty if they were not.
  [[nodiscard]] const std::string& loop_reason() const { return loop_reason_; }

 private:
  /// The peak of a plain pass, which is measured only if the chunk size depends on it.
  int64_t activation_bytes(int64_t population);

  Probed loss_;
  Layout layout_;
  bool batched_;
  Chunking chunking_;
  std::optional<int64_t> activation_bytes_;
  std::string loop_reason_;
};

}  // namespace fwdgrad::detail
