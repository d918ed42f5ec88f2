// Binds an aggregate as an immutable Python class, which is built from keywords and keeps the
// defaults that it has in C++.
#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "python/native/casters.h"

namespace fwdgrad::python {

struct Field {
  const char* name;
  /// Whole sentences. They also follow the error for a value of the wrong type.
  const char* doc;
  std::function<py::object(py::handle record)> get;
  /// Empty if only the library can make the record.
  std::function<void(void* record, py::handle value)> set{};
};

template <typename Record, typename Value>
Field read_only(const char* name, Value Record::* member, const char* doc) {
  return {.name = name, .doc = doc, .get = [member](py::handle record) {
            return py::cast(record.cast<const Record&>().*member);
          }};
}

template <typename Record, typename Value>
Field field(const char* name, Value Record::* member, const char* doc) {
  Field result = read_only(name, member, doc);
  result.set = [member](void* record, py::handle value) {
    static_cast<Record*>(record)->*member = value.cast<Value>();
  };
  return result;
}

/// Sets the fields of `record` from a constructor's arguments, or throws in the name of `type`.
void set_fields(const char* type, const std::vector<Field>& fields, void* record,
                const py::args& values, const py::kwargs& keywords);

/// Gives `type` its attributes, equality and `repr`, and lists the fields in its docstring. If they
/// can be set, `defaults` is a record with nothing set, and otherwise None.
void describe_fields(py::handle type, const std::vector<Field>& fields, py::handle defaults);

template <typename Record>
py::class_<Record> record(py::handle scope, const char* name, const char* doc,
                          const std::vector<Field>& fields = {}) {
  py::class_<Record> type(scope, name, doc, py::is_final());
  py::object defaults = py::none();
  if constexpr (std::is_default_constructible_v<Record>) {
    if (fields.empty() || fields.front().set) {
      type.def(py::init([name, fields](const py::args& values, const py::kwargs& keywords) {
        Record result{};
        set_fields(name, fields, &result, values, keywords);
        return result;
      }));
      defaults = type();
    }
  }
  describe_fields(type, fields, defaults);
  return type;
}

/// Returns the options that `keywords` set. Their record must have been bound.
template <typename Options>
Options options_from(const py::kwargs& keywords) {
  return py::type::of<Options>()(**keywords).template cast<Options>();
}

/// Returns `doc`, followed by the list of the keywords that `options_from<Options>` takes.
template <typename Options>
std::string with_keywords(const char* doc) {
  return doc + py::type::of<Options>().attr("_field_docs").template cast<std::string>();
}

}  // namespace fwdgrad::python
