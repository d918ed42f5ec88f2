#include "python/native/attributes.h"

#include <algorithm>
#include <thread>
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

struct NotedModules {
  std::vector<NotedContainer> containers;
  std::unordered_set<const PyObject*> seen;

  /// Notes `module` and its submodules, unless they have been noted.
  void add(py::handle module);
};

std::function<bool()> restorer_of(std::shared_ptr<NotedModules> modules) {
  return [noted = std::move(modules)] {
    const py::gil_scoped_acquire gil;
    return std::ranges::count_if(noted->containers, &NotedContainer::restore) > 0;
  };
}

void NotedModules::add(py::handle module) {
  for (std::vector<py::handle> open{module}; !open.empty();) {
    const py::handle part = open.back();
    open.pop_back();
    if (part.is_none() || !seen.insert(part.ptr()).second) {
      continue;
    }
    const py::dict attributes = part.attr("__dict__");
    containers.emplace_back(attributes);
    for (const auto& [name, value] : attributes) {
      if (is_plain_dict(value) || PyList_CheckExact(value.ptr())) {
        containers.emplace_back(value);
      }
    }
    // A TorchScript module keeps its children in a class of its own.
    if (const py::object children = attributes["_modules"]; is_plain_dict(children)) {
      for (const auto& [name, child] : children.cast<py::dict>()) {
        open.push_back(child);
      }
    }
  }
}

}  // namespace

std::function<bool()> attribute_restorer(py::handle module) {
  const auto noted = shared(NotedModules());
  noted->add(module);
  return restorer_of(noted);
}

std::function<bool()> called_modules_restorer() {
  // Private PyTorch API: the dict that register_module_forward_pre_hook adds to.
  static const py::handle hooks =
      py::object(py::module_::import("torch.nn.modules.module").attr("_global_forward_pre_hooks"))
          .release();
  const auto noted = shared(NotedModules());
  const py::handle hook = py::cpp_function([noted, thread = std::this_thread::get_id()](
                                               py::handle module, py::handle /*inputs*/) {
                            if (thread == std::this_thread::get_id()) {
                              noted->add(module);
                            }
                          }).release();
  hooks[hook] = py::reinterpret_steal<py::object>(hook);
  return restorer_of({noted.get(), [noted, hook](NotedModules* /*modules*/) {
                        const py::gil_scoped_acquire gil;
                        hooks.attr("pop")(hook);
                      }});
}

}  // namespace fwdgrad::python
