#include "fwdgrad/core/activation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>

#include <numbers>

namespace fwdgrad::detail {

at::Tensor activate(Activation activation, const at::Tensor& before) {
  switch (activation) {
    case Activation::kRelu:
      return before.relu();
    case Activation::kElu:
      return at::elu(before);
    case Activation::kTanh:
      return before.tanh();
    case Activation::kGelu:
      return at::gelu(before);
  }
  TORCH_CHECK_VALUE(false, "fwdgrad: unknown activation ", static_cast<int>(activation), ".");
}

at::Tensor derivative(Activation activation, const at::Tensor& before, const at::Tensor& after) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (activation) {
    case Activation::kRelu:
      return after.sign();
    case Activation::kElu:
      return after.clamp_max(0) + 1;
    case Activation::kTanh:
      return 1 - after.square();
    case Activation::kGelu:
      return (0.5 * (before / -sqrt2).erfc()) +
             (before * (-0.5 * before.square()).exp() * (inv_sqrtpi / sqrt2));
  }
  TORCH_CHECK_VALUE(false, "fwdgrad: unknown activation ", static_cast<int>(activation), ".");
}

}  // namespace fwdgrad::detail
