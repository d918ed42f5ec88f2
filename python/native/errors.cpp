#include "python/native/errors.h"

#include <torch/csrc/Exceptions.h>

#include <exception>
#include <stdexcept>

#include "fwdgrad/distributed/communicator.h"

namespace fwdgrad::python {
namespace {

py::object errors_module() { return py::module_::import("fwdgrad._errors"); }

void raise_reworded(py::handle type, const std::string& message) {
  py::set_error(type, in_python(message).c_str());
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::nested_exception& carrier) {
    try {
      carrier.rethrow_nested();
    } catch (py::error_already_set& original) {
      original.restore();
    }
  } catch (const c10::ValueError& error) {
    raise_reworded(PyExc_ValueError, error.msg());
  } catch (const c10::TypeError& error) {
    raise_reworded(PyExc_TypeError, error.msg());
  } catch (const c10::IndexError& error) {
    raise_reworded(PyExc_IndexError, error.msg());
  } catch (const c10::NotImplementedError& error) {
    raise_reworded(PyExc_NotImplementedError, error.msg());
  } catch (const c10::OutOfMemoryError&) {
    torch::translate_exception_to_python(thrown);
  } catch (const c10::Error& error) {
    raise_reworded(PyExc_RuntimeError, error.msg());
  } catch (const python_error&) {
    torch::translate_exception_to_python(thrown);  // A hook raised it during a backward pass.
  } catch (const RankFailure& error) {
    raise_reworded(errors_module().attr("RankFailure"), error.what());
  } catch (const std::invalid_argument& error) {
    raise_reworded(PyExc_ValueError, error.what());
  }
}

}  // namespace

void rethrow_for_library(const py::error_already_set& error) {
  const auto kind =
      errors_module().attr("classify")(error.value(), error.trace()).cast<std::string>();
  if (kind == "own") {
    throw;
  }
  const auto message = py::str(error.value()).cast<std::string>();
  if (kind == "refusal") {
    std::throw_with_nested(std::invalid_argument(message));
  }
  if (kind == "bad_value") {
    std::throw_with_nested(c10::ValueError(message));
  }
  if (kind == "out_of_memory") {
    std::throw_with_nested(c10::OutOfMemoryError(message));
  }
  if (kind == "not_implemented") {
    std::throw_with_nested(c10::NotImplementedError(message));
  }
  std::throw_with_nested(c10::Error(message));
}

std::string in_python(const std::string& message) {
  return errors_module().attr("in_python")(message).cast<std::string>();
}

void translate_errors() { py::register_local_exception_translator(&translate); }

}  // namespace fwdgrad::python
