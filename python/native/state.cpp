#include "python/native/state.h"

#include <ATen/ops/from_blob.h>

#include <sstream>
#include <string>
#include <variant>
#include <vector>

namespace fwdgrad::python {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

/// In an archive this key holds a pickle, and in a state dict the object itself. So the only
/// pickles that are read are those made here.
constexpr const char* kPythonKey = "python";

/// The tensor comes first, since one that holds a single integer would also pass for an int.
using Plain = std::variant<at::Tensor, bool, int64_t, double, std::string, std::vector<double>>;

InputArchive reopened(OutputArchive& archive) {
  std::stringstream bytes;
  archive.save_to(bytes);
  InputArchive result;
  result.load_from(bytes);
  return result;
}

Plain plain_value(const c10::IValue& value) {
  if (value.isTensor()) {
    return value.toTensor();
  }
  if (value.isString()) {
    return value.toStringRef();
  }
  if (value.isDoubleList()) {
    return value.toDoubleVector();
  }
  if (value.isDouble()) {
    return value.toDouble();
  }
  return value.isBool() ? Plain(value.toBool()) : Plain(value.toInt());
}

// NOLINTNEXTLINE(misc-no-recursion): archives nest.
py::dict read_all(InputArchive& archive) {
  py::dict state;
  for (const auto& key : archive.keys()) {
    if (InputArchive nested; archive.try_read(key, nested)) {
      state[key.c_str()] = read_all(nested);
    } else if (key == kPythonKey) {
      state[kPythonKey] = read_python_state(archive);
    } else {
      c10::IValue value;
      archive.read(key, value);
      state[key.c_str()] = plain_value(value);
    }
  }
  return state;
}

// NOLINTNEXTLINE(misc-no-recursion): archives nest.
void write_all(OutputArchive& archive, const py::dict& state) {
  for (const auto& [name, value] : state) {
    // An archive's keys are written into TorchScript source.
    const py::str text(name);
    const auto key = text.cast<std::string>();
    py::detail::make_caster<Plain> plain;
    const bool nests = py::isinstance<py::dict>(value);
    TORCH_CHECK_VALUE(
        text.attr("isidentifier")().cast<bool>() &&
            (key == kPythonKey || nests || plain.load(value, /*convert=*/false)),
        "fwdgrad: this state dict is not one of fwdgrad's, which hold nothing like its entry '",
        key, "'.");
    if (key == kPythonKey) {
      write_python_state(archive, value);
    } else if (nests) {
      OutputArchive nested(archive.compilation_unit());
      write_all(nested, value.cast<py::dict>());
      archive.write(key, nested);
    } else {
      std::visit([&](const auto& held) { archive.write(key, c10::IValue(held)); },
                 static_cast<Plain&>(plain));
    }
  }
}

/// Returns the first key of `own`, at any depth, that `given` lacks or holds another type under.
std::string damaged_key(const py::dict& own, const py::dict& given) {
  for (std::vector open{std::pair(own, given)}; !open.empty();) {
    const auto [wanted, found] = open.back();
    open.pop_back();
    for (const auto& [key, value] : wanted) {
      if (!found.contains(key) || !py::isinstance(found[key], py::type::of(value))) {
        return py::repr(key);
      }
      if (py::isinstance<py::dict>(value) && !key.equal(py::str(kPythonKey))) {
        open.emplace_back(value.cast<py::dict>(), found[key]);
      }
    }
  }
  return "";
}

void load_archive(const py::dict& state, const Load& load) {
  OutputArchive written;
  write_all(written, state);
  auto archive = reopened(written);
  load(archive);
}

}  // namespace

py::dict state_dict_from(const Save& save) {
  OutputArchive archive;
  save(archive);
  auto saved = reopened(archive);
  return read_all(saved);
}

void load_state_dict(const py::dict& state, const Save& save, const Load& load) {
  const py::dict before = state_dict_from(save);
  try {
    load_archive(state, load);
  } catch (const std::exception& error) {
    load_archive(before, load);
    // A refusal of the library's, or an exception from Python, says what is wrong. LibTorch's own
    // errors do not.
    const bool explained = dynamic_cast<const c10::ValueError*>(&error) != nullptr ||
                           dynamic_cast<const py::error_already_set*>(&error) != nullptr;
    const auto key = explained ? "" : damaged_key(before, state);
    TORCH_CHECK_VALUE(key.empty(), "fwdgrad: the state dict is damaged. Its entry ", key,
                      " is missing, or is of the wrong type.");
    throw;
  }
}

void write_python_state(OutputArchive& archive, py::handle state) {
  auto bytes = py::module_::import("pickle").attr("dumps")(state).cast<std::string>();
  archive.write(kPythonKey, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone(),
                /*is_buffer=*/true);
}

py::object read_python_state(InputArchive& archive) {
  at::Tensor bytes;
  archive.read(kPythonKey, bytes, /*is_buffer=*/true);
  return py::module_::import("pickle").attr("loads")(
      py::bytes(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()));
}

}  // namespace fwdgrad::python
