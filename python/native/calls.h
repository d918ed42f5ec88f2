// Calls between the languages. The library always works without the GIL: a thread that held it
// while it waited for its turn to run a closure would stop the thread whose turn it is.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/runtime/interruption.h"
#include "python/native/casters.h"
#include "python/native/errors.h"

namespace fwdgrad::python {

/// While it exists, other Python threads run, and Ctrl-C stops the library's long loops.
class Working {
 public:
  Working();

 private:
  py::gil_scoped_release released_;
  detail::Interruptible interruptible_;
};

using ReleasesGil = py::call_guard<Working>;

/// Returns a handle on `value`, which holds Python objects. The handle may be copied and dropped
/// without the GIL.
template <typename Value>
std::shared_ptr<Value> shared(Value value) {
  return {new Value(std::move(value)), [](const Value* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Calls a user's closure. The caller must hold the GIL.
template <typename... Arguments>
py::object call_closure(const py::function& function, const Arguments&... arguments) {
  try {
    return function(arguments...);
  } catch (const py::error_already_set& error) {
    rethrow_for_library(error);
  }
}

/// Converts a closure's result, which is a tensor, or a number in place of a scalar one.
at::Tensor loss_from(const py::object& value);

/// Wraps a Python function that returns a loss.
detail::Closure closure_of(const py::function& function);

std::string class_name(py::handle object);

/// Converts what a user's `function` returned, or throws to say that it must return `wanted`.
template <typename Result>
Result returned(const py::object& value, const std::string& function, const char* wanted) {
  try {
    return value.cast<Result>();
  } catch (const py::builtin_exception&) {
    TORCH_CHECK_TYPE(false, function, " must return ", wanted, ", but returned ", class_name(value),
                     ".");
  }
}

/// Calls the methods that a Python class defines in place of those of `Base`. It holds the GIL.
template <typename Base>
class Overrides {
 public:
  explicit Overrides(const Base* object) : object_(object) {}

  [[nodiscard]] std::string class_name() const { return python::class_name(py::cast(object_)); }

  /// Returns nothing if the class does not define `method`.
  template <typename Result, typename... Arguments>
  std::optional<Result> optional(const char* method, const char* wanted,
                                 const Arguments&... arguments) const {
    const py::function function = py::get_override(object_, method);
    if (!function) {
      return std::nullopt;
    }
    return returned<Result>(function(arguments...), class_name() + "." + method, wanted);
  }

  template <typename Result = py::object, typename... Arguments>
  Result required(const char* method, const char* wanted, const Arguments&... arguments) const {
    auto result = optional<Result>(method, wanted, arguments...);
    if (!result) {
      C10_THROW_ERROR(NotImplementedError, c10::str(class_name(), " must define ", method, "."));
    }
    return std::move(*result);
  }

 private:
  py::gil_scoped_acquire gil_;
  const Base* object_;
};

/// Lends Python a function that is valid only for a while. Python may keep it, but a call after the
/// loan has ended throws.
template <typename Result, typename... Arguments>
class Loan {
 public:
  using Function = std::function<Result(Arguments...)>;

  /// `limit` says when the function may be called.
  Loan(Function function, const char* limit)
      : slot_(std::make_shared<Function>(std::move(function))), limit_(limit) {}
  ~Loan() { *slot_ = nullptr; }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  [[nodiscard]] Function function() const {
    return [slot = slot_, limit = limit_](Arguments... arguments) {
      TORCH_CHECK(*slot, "fwdgrad: ", limit);
      return (*slot)(arguments...);
    };
  }

 private:
  std::shared_ptr<Function> slot_;
  const char* limit_;
};

}  // namespace fwdgrad::python
