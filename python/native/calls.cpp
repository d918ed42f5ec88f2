#include "python/native/calls.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/autograd/python_variable.h>

namespace fwdgrad::python {
namespace {

void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

}  // namespace

Working::Working() : interruptible_(&run_signal_handlers) {}

at::Tensor loss_from(const py::object& value) {
  if (THPVariable_Check(value.ptr())) {
    return value.cast<at::Tensor>();
  }
  return at::scalar_tensor(returned<double>(value, "fwdgrad: the closure", "a tensor"),
                           at::kDouble);
}

detail::Closure closure_of(const py::function& function) {
  return [held = shared(function)] {
    const py::gil_scoped_acquire gil;
    return loss_from(call_closure(*held));
  };
}

std::string class_name(py::handle object) {
  return py::type::of(object).attr("__name__").cast<std::string>();
}

}  // namespace fwdgrad::python
