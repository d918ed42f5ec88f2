#include "fwdgrad/runtime/interruption.h"

#include <chrono>
#include <utility>

namespace fwdgrad::detail {
namespace {

constexpr std::chrono::milliseconds kCheckInterval{50};

thread_local Interruptible::Check active_check = nullptr;
thread_local std::chrono::steady_clock::duration latest_check{};

auto time_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace

Interruptible::Interruptible(Check check) : outer_(std::exchange(active_check, check)) {
  latest_check = time_now();
}

Interruptible::~Interruptible() { active_check = outer_; }

void allow_interruption() {
  if (active_check == nullptr) {
    return;
  }
  if (const auto now = time_now(); now - latest_check > kCheckInterval) {
    latest_check = now;
    active_check();
  }
}

}  // namespace fwdgrad::detail
