// The activations of `Mlp`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace fwdgrad {

/// ELU has a coefficient of 1. GELU is the exact form, with erf.
enum class Activation : uint8_t { kRelu, kElu, kTanh, kGelu };

namespace detail {

at::Tensor activate(Activation activation, const at::Tensor& before);

/// The activation's derivative at each element of `before`, given `after`, its value there.
at::Tensor derivative(Activation activation, const at::Tensor& before, const at::Tensor& after);

}  // namespace detail
}  // namespace fwdgrad
