// fwdgrad._native, the extension module. The package re-exports what users need of it.
#include <cstdlib>
#include <cstring>

#include "fwdgrad/version.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/errors.h"

namespace {

/// Left to itself, pybind11 ends the process if one of its objects meets pickle's oldest protocols.
void refuse_pickling(const py::module_& module) {
  for (const auto& [name, type] : py::dict(module.attr("__dict__"))) {
    if (!py::isinstance<py::type>(type) || type.attr("__dict__").contains("__reduce__")) {
      continue;
    }
    type.attr("__reduce__") = py::cpp_function(
        [](py::handle self) {
          throw py::type_error(fwdgrad::python::class_name(self) + " cannot be pickled or copied." +
                               (py::hasattr(self, "state_dict") ? " Save its state_dict()." : ""));
        },
        py::is_method(type));
  }
}

/// Python cannot assign to the docstring of a compiled function. pybind11 frees it with `free`.
void set_doc(py::handle function, const std::string& text) {
  auto* compiled = reinterpret_cast<PyCFunctionObject*>(py::detail::get_function(function).ptr());
  TORCH_CHECK_TYPE(compiled != nullptr && PyCFunction_Check(compiled),
                   "The function is not compiled.");
  std::free(const_cast<char*>(std::exchange(compiled->m_ml->ml_doc, strdup(text.c_str()))));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace fwdgrad::python;
  // The stubs give the signatures. pybind11's own would show C++ types.
  py::options options;
  options.disable_function_signatures();

  module.doc() = "The bindings of the C++ library. Import them from fwdgrad.";
  module.attr("version") = fwdgrad::kVersion;
  translate_errors();
  // A class must be bound before any record that has one as a default.
  bind_noise(module);
  bind_rules(module);
  bind_guesses(module);
  bind_sharding(module);
  bind_options(module);
  bind_objectives(module);
  bind_estimator(module);
  bind_black_boxes(module);
  bind_unrolled(module);
  bind_theory(module);
  bind_diagnostics(module);
  bind_joint(module);
  module.def("set_doc", &set_doc, "Replaces the docstring of one of this module's functions.");
  refuse_pickling(module);
}
