// A state dict holds what the library saves in an archive, key for key. It is made of numbers,
// strings and tensors, so that loading one runs no code, as loading an archive's bytes could.
#pragma once

#include <torch/serialize/archive.h>

#include <functional>

#include "python/native/casters.h"

namespace fwdgrad::python {

using Save = std::function<void(torch::serialize::OutputArchive&)>;
using Load = std::function<void(torch::serialize::InputArchive&)>;

py::dict state_dict_from(const Save& save);
/// If `state` is refused, even half way, what was there before is put back.
void load_state_dict(const py::dict& state, const Save& save, const Load& load);

/// These save and load the state of a part that is written in Python. They need the GIL.
void write_python_state(torch::serialize::OutputArchive& archive, py::handle state);
py::object read_python_state(torch::serialize::InputArchive& archive);

/// Gives a class with `save` and `load` the methods `state_dict` and `load_state_dict`.
template <typename Class>
void add_state_dict(Class& type) {
  using Saved = Class::type;
  type.def(
      "state_dict",
      [](const Saved& self) { return state_dict_from([&](auto& archive) { self.save(archive); }); },
      "Returns a copy of all that it has learned, with a format version, for torch.save.");
  type.def(
      "load_state_dict",
      [](Saved& self, const py::dict& state) {
        load_state_dict(
            state, [&](auto& archive) { self.save(archive); },
            [&](auto& archive) { self.load(archive); });
      },
      py::arg("state"), "Takes back what state_dict returned, or raises and changes nothing.");
}

}  // namespace fwdgrad::python
