#include "python/native/attributes.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "python/native/calls.h"

namespace fwdgrad::python {
namespace {

bool is_plain_dict(py::handle value) {
  return PyDict_CheckExact(value.ptr()) || PyODict_CheckExact(value.ptr());
}

/// Returns a list's items, or a dict's keys and values in turn.
std::vector<py::object> items_of(py::handle container) {
  std::vector<py::object> items;
  if (py::len(container) == 0) {
    return items;
  }
  for (const py::handle item : container) {
    items.push_back(py::reinterpret_borrow<py::object>(item));
    if (is_plain_dict(container)) {
      items.push_back(container[item]);
    }
  }
  return items;
}

class NotedContainer {
 public:
  explicit NotedContainer(py::handle container)
      : container_(py::reinterpret_borrow<py::object>(container)), items_(items_of(container)) {}

  /// Returns whether it had changed.
  [[nodiscard]] bool restore() const {
    const auto now = items_of(container_);
    if (std::ranges::equal(now, items_, [](py::handle a, py::handle b) { return a.is(b); })) {
      return false;
    }
    container_.attr("clear")();
    const bool is_dict = is_plain_dict(container_);
    for (size_t i = 0; i < items_.size(); i += is_dict ? 2 : 1) {
      if (is_dict) {
        container_[items_[i]] = items_[i + 1];
      } else {
        container_.attr("append")(items_[i]);
      }
    }
    return true;
  }

 private:
  py::object container_;
  std::vector<py::object> items_;
};

}  // namespace

std::function<bool()> attribute_restorer(py::handle module) {
  const auto noted = shared(std::vector<NotedContainer>());
  std::unordered_set<const PyObject*> seen;
  for (std::vector<py::handle> open{module}; !open.empty();) {
    const py::handle part = open.back();
    open.pop_back();
    if (part.is_none() || !seen.insert(part.ptr()).second) {
      continue;
    }
    const py::dict attributes = part.attr("__dict__");
    noted->emplace_back(attributes);
    for (const auto& [name, value] : attributes) {
      if (is_plain_dict(value) || PyList_CheckExact(value.ptr())) {
        noted->emplace_back(value);
      }
    }
    // A TorchScript module keeps its children in a class of its own.
    if (const py::object children = attributes["_modules"]; is_plain_dict(children)) {
      for (const auto& [name, child] : children.cast<py::dict>()) {
        open.push_back(child);
      }
    }
  }
  return [noted] {
    const py::gil_scoped_acquire gil;
    return std::ranges::count_if(*noted, &NotedContainer::restore) > 0;
  };
}

}  // namespace fwdgrad::python
