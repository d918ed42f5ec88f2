// Lets a program stop a long estimate, as Python does at Ctrl-C.
#pragma once

namespace fwdgrad::detail {

/// While it exists, long loops on its thread call `check` some twenty times a second. To stop the
/// work, `check` throws.
class Interruptible {
 public:
  using Check = void (*)();

  explicit Interruptible(Check check);
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  Check outer_;
};

/// Marks a place in a long loop at which an exception would leave nothing half done.
void allow_interruption();

}  // namespace fwdgrad::detail
