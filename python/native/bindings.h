// Each of these adds one part of the library to the extension module.
#pragma once

#include "python/native/casters.h"

namespace fwdgrad::python {

void bind_noise(py::module_& module);
void bind_rules(py::module_& module);
void bind_guesses(py::module_& module);
void bind_sharding(py::module_& module);
void bind_options(py::module_& module);
void bind_objectives(py::module_& module);
void bind_estimator(py::module_& module);
void bind_black_boxes(py::module_& module);
void bind_unrolled(py::module_& module);
void bind_theory(py::module_& module);
void bind_diagnostics(py::module_& module);
void bind_joint(py::module_& module);

}  // namespace fwdgrad::python
