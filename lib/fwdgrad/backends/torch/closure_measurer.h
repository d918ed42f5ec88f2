// The torch backend: measures slopes of any closure with LibTorch's own operators.
#pragma once

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

class ClosureMeasurer final : public Measurer {
 public:
  /// Unless `batched` is off, it tries a chunk of members in one pass before it falls back to a
  /// loop.
  ClosureMeasurer(Request request, Probed loss, bool batched)
      : Measurer(std::move(request)), loss_(std::move(loss)), batched_(batched) {}

  Measurement measure(Members members, bool with_sums) override;

 private:
  /// Returns the peak of a plain pass, or 0 if the size of a chunk cannot depend on that.
  [[nodiscard]] int64_t activation_bytes(Members members) const;

  Probed loss_;
  bool batched_;
};

}  // namespace fwdgrad::detail
