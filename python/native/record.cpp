#include "python/native/record.h"

#include <algorithm>

#include "python/native/calls.h"

namespace fwdgrad::python {
namespace {

void set_field(const char* type, const Field& field, void* record, py::handle value) {
  try {
    field.set(record, value);
  } catch (const py::value_error& error) {
    throw py::value_error(c10::str("fwdgrad.", type, ": ", field.name, "=", error.what()));
  } catch (const py::builtin_exception&) {
    throw py::type_error(c10::str("fwdgrad.", type, ": ", field.name, " cannot be ",
                                  py::repr(value), ". ", field.doc));
  }
}

py::dict as_dict(py::handle record) {
  py::dict values;
  for (const py::handle name : record.attr("__match_args__")) {
    values[name] = record.attr(name);
  }
  return values;
}

py::tuple as_tuple(py::handle record) { return as_dict(record).attr("values")(); }

std::string as_call(py::handle record) {
  std::vector<std::string> arguments;
  for (const auto& [name, value] : as_dict(record)) {
    arguments.push_back(c10::str(name, "=", py::repr(value)));
  }
  return c10::str(class_name(record), "(", c10::Join(", ", arguments), ")");
}

}  // namespace

void set_fields(const char* type, const std::vector<Field>& fields, void* record,
                const py::args& values, const py::kwargs& keywords) {
  if (values.size() > fields.size()) {
    throw py::type_error(c10::str("fwdgrad.", type, ": it takes ", fields.size(),
                                  " arguments at most, but was given ", values.size(), "."));
  }
  for (size_t place = 0; place < values.size(); ++place) {
    set_field(type, fields[place], record, values[place]);
  }
  for (const auto& [keyword, value] : keywords) {
    const auto name = keyword.cast<std::string>();
    const auto found = std::ranges::find(fields, name, &Field::name);
    if (found == fields.end()) {
      std::vector<const char*> names(fields.size());
      std::ranges::transform(fields, names.begin(), &Field::name);
      throw py::type_error(c10::str("fwdgrad.", type, ": there is no option '", name, "'. It has ",
                                    names.empty() ? "none" : c10::Join(", ", names), "."));
    }
    if (found - fields.begin() < std::ssize(values)) {
      throw py::type_error(c10::str("fwdgrad.", type, ": ", name, " is given twice."));
    }
    set_field(type, *found, record, value);
  }
}

void describe_fields(py::handle type, const std::vector<Field>& fields, py::handle defaults) {
  const auto property = py::module_::import("builtins").attr("property");
  py::list names;
  std::string docs = fields.empty() ? "" : "\n";
  for (const Field& field : fields) {
    names.append(field.name);
    type.attr(field.name) = property(py::cpp_function(field.get), py::arg("doc") = field.doc);
    docs += c10::str("\n", field.name,
                     defaults.is_none() ? "" : c10::str("=", py::repr(field.get(defaults))),
                     "\n    ", field.doc);
  }
  type.attr("__match_args__") = py::tuple(names);
  type.attr("_field_docs") = docs;
  type.attr("__doc__") = type.attr("__doc__").cast<std::string>() + docs;

  const auto add = [&](const char* name, auto method) {
    type.attr(name) = py::cpp_function(method, py::name(name), py::is_method(type));
  };
  add("_asdict", &as_dict);
  add("__repr__", &as_call);
  add("__eq__", [](py::handle self, py::handle other) {
    return py::type::of(self).is(py::type::of(other)) && as_tuple(self).equal(as_tuple(other));
  });
  add("__hash__", [](py::handle self) { return py::hash(as_tuple(self)); });
  if (!defaults.is_none()) {
    add("__reduce__",
        [](py::handle self) { return py::make_tuple(py::type::of(self), as_tuple(self)); });
  }
}

}  // namespace fwdgrad::python
