// Follows the operators that a closure calls.
#pragma once

#include <span>

namespace c10 {
struct IValue;
}  // namespace c10

namespace fwdgrad::detail {

class Interposer;
struct OperatorFacts;

/// One operator of a closure, once it has run.
struct Call {
  const OperatorFacts& facts;
  /// As the closure gave them, with no stand-ins.
  std::span<const c10::IValue> arguments;
  /// The closure gets whatever is left here.
  std::span<c10::IValue> results;
  Interposer& interposer;
};

/// The operators that a tap calls itself are not interposed.
class Tap {
 public:
  virtual ~Tap() = default;

  /// These come before and after each run of the closure.
  virtual void start() {}
  virtual void finish() {}
  virtual void see(const Call& call) = 0;
};

}  // namespace fwdgrad::detail
