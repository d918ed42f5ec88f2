// The two halves of a step of `optim::LeanES`, neither of which holds a whole direction. The
// request must have an ES probe, and standard noise with independent entries.
#pragma once

#include <memory>

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/measurer.h"

namespace fwdgrad::detail {

/// Returns a measurer that perturbs one tensor at a time, as the loss reads it. It gives no sums.
std::unique_ptr<Measurer> lean_measurer(Request request, Probed loss);

/// Takes SGD's step on `weights`, which are tensor number `place` of the directions, along the
/// directions summed with `coefficients`.
void lean_descend(const at::Tensor& weights, size_t place, const Directions& directions,
                  const at::Tensor& coefficients, double rate, double weight_decay);

}  // namespace fwdgrad::detail
