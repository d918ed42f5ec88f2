// The two halves of a step of `optim::LeanES`, neither of which holds a whole direction. The
// request must have an ES probe, and standard noise with independent entries.
#pragma once

#include <memory>
#include <optional>

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

/// Returns a measurer that perturbs one tensor at a time, as the loss reads it. Low-rank noise on a
/// layer's weight is added to the layer's output instead. It gives no sums.
std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss);

struct LeanUpdate {
  /// One for each direction.
  at::Tensor coefficients;
  /// A boolean: whether any loss was finite. If none was, not even weight decay applies.
  at::Tensor measured;
  double rate = 0;
  double weight_decay = 0;
  /// A row of an embedding whose gradient is known to be zero.
  std::optional<int64_t> padding_row{};
};

/// Takes SGD's step on `weights`, which are tensor number `place` of the request's directions.
void lean_descend(const at::Tensor& weights, size_t place, const Request& request,
                  const LeanUpdate& update);

}  // namespace fwdgrad::detail
