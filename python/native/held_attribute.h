// Python can be interrupted between any two of its instructions, so a change to the whole process
// that must be undone is made and undone here.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "python/native/casters.h"

namespace fwdgrad::python {

/// A context manager. While any thread is inside it, an object's attribute has a given value.
class HeldAttribute {
 public:
  HeldAttribute(py::object owner, const std::string& name, py::object value)
      : owner_(std::move(owner)), name_(name), value_(std::move(value)) {}

  void enter() {
    if (users_ == 0) {
      before_ = owner_.attr(name_);
      owner_.attr(name_) = value_;
    }
    ++users_;
  }

  void leave(const py::args& /*exception*/) {
    if (--users_ == 0) {
      owner_.attr(name_) = before_;
    }
  }

 private:
  py::object owner_;
  py::str name_;
  py::object value_;
  py::object before_;
  /// The GIL guards it.
  int64_t users_ = 0;
};

}  // namespace fwdgrad::python
