// Errors pass both ways: from a Python closure up through the library, and from there to Python.
#pragma once

#include <string>

#include "python/native/casters.h"

namespace fwdgrad::python {

/// Call it while handling `error`, which a closure raised. The library reads the type of an error
/// to decide whether to loop or to take smaller chunks, so one from PyTorch is thrown as LibTorch's
/// own, with the Python exception nested in it. Any other is thrown as it is.
[[noreturn]] void rethrow_for_library(const py::error_already_set& error);

/// Returns the library's `message` with Python's names in it.
std::string in_python(const std::string& message);

/// Makes this module raise a nested Python exception as itself, and reword the library's errors.
void translate_errors();

}  // namespace fwdgrad::python
