#include "fwdgrad/objectives/quadratic.h"

#include <memory>

namespace fwdgrad {
namespace {

int64_t dimension_of(const at::Tensor& start) {
  TORCH_CHECK_VALUE(start.is_floating_point() && start.dim() > 0 && start.numel() > 0,
                    "fwdgrad::Quadratic: start must be floats of shape [..., D], but is ",
                    start.scalar_type(), " of shape ", start.sizes(), ".");
  return start.size(-1);
}

void check_shape(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK_VALUE(tensor.sizes() == shape, "fwdgrad::Quadratic: ", name, " must have shape ",
                    shape, " to match start, but has ", tensor.sizes(), ".");
}

}  // namespace

QuadraticImpl::QuadraticImpl(const at::Tensor& start, const at::Tensor& hessian,
                             const at::Tensor& linear)
    : start_(start.detach().clone()),
      hessian_(hessian.detach().to(start)),
      linear_(linear.defined() ? linear.detach().to(start) : start.new_zeros(start.size(-1))) {
  QuadraticImpl::reset();
}

void QuadraticImpl::reset() {
  // Cloneable::clone calls this on a copy with nothing registered, whose members are still shared.
  if (parameters().empty()) {
    x = register_parameter("x", start_.clone());
    hessian_ = register_buffer("hessian", hessian_.clone());
    linear_ = register_buffer("linear", linear_.clone());
  }
  x.detach().copy_(start_);
}

at::Tensor QuadraticImpl::forward() const {
  return (x * linear_.add(hessian_times_x(), 0.5)).sum(-1);
}

at::Tensor QuadraticImpl::gradient() const { return (hessian_times_x() + linear_).detach(); }

at::Tensor QuadraticImpl::hessian_times_x() const {
  return hessian_.dim() == 1 ? x * hessian_ : x.matmul(hessian_);
}

Quadratic Quadratic::spherical(const at::Tensor& start,
                               std::optional<int64_t> intrinsic_dimension) {
  const int64_t dimension = dimension_of(start);
  const int64_t curved = intrinsic_dimension.value_or(dimension);
  TORCH_CHECK_VALUE(curved >= 1 && curved <= dimension,
                    "fwdgrad::Quadratic: intrinsic_dimension must be from 1 to the dimension, ",
                    dimension, ", but is ", curved, ".");
  const auto eigenvalues = start.new_zeros(dimension);
  eigenvalues.narrow(0, 0, curved).fill_(1);
  return diagonal(start, eigenvalues);
}

Quadratic Quadratic::diagonal(const at::Tensor& start, const at::Tensor& eigenvalues) {
  check_shape("eigenvalues", eigenvalues, {dimension_of(start)});
  return {std::make_shared<QuadraticImpl>(QuadraticImpl(start, eigenvalues, {}))};
}

Quadratic Quadratic::dense(const at::Tensor& start, const at::Tensor& hessian,
                           const at::Tensor& linear) {
  const int64_t dimension = dimension_of(start);
  check_shape("hessian", hessian, {dimension, dimension});
  if (linear.defined()) {
    check_shape("linear", linear, {dimension});
  }
  const auto matrix = hessian.to(start);
  return {std::make_shared<QuadraticImpl>(QuadraticImpl(start, (matrix + matrix.t()) / 2, linear))};
}

}  // namespace fwdgrad
