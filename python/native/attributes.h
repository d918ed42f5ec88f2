// A module in Python may keep state by assigning to its attributes, which no operator shows.
#pragma once

#include <functional>

#include "python/native/casters.h"

namespace fwdgrad::python {

/// Returns a function that gives the attributes of `module`, and of its submodules, the values that
/// they have now, and returns whether any had changed. That covers the items of an attribute that
/// is a list or a dict, and nothing deeper. It runs no Python code, so Ctrl-C cannot cut it short.
std::function<bool()> attribute_restorer(py::handle module);

/// The same for an estimator that was given only tensors. Until the function is destroyed, it takes
/// in each module that this thread calls, as that module stands before its first call.
std::function<bool()> called_modules_restorer();

}  // namespace fwdgrad::python
