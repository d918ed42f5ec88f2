#include "fwdgrad/runtime/own_arithmetic.h"

#include <ATen/autocast_mode.h>

#include <utility>

namespace fwdgrad::detail {
namespace {

thread_local OwnArithmetic* latest_own_arithmetic = nullptr;

}  // namespace

// Autocast is on for a device exactly when its dispatch key is not excluded.
OwnArithmetic::OwnArithmetic()
    : outer_(std::exchange(latest_own_arithmetic, this)),
      autocast_(c10::autocast_dispatch_keyset - c10::impl::tls_local_dispatch_key_set().excluded_) {
}

OwnArithmetic::~OwnArithmetic() { latest_own_arithmetic = outer_; }

std::optional<at::ScalarType> OwnArithmetic::callers_autocast(at::Device device) {
  if (latest_own_arithmetic == nullptr || latest_own_arithmetic->autocast_.empty() ||
      !latest_own_arithmetic->autocast_.has(
          at::autocast::get_autocast_dispatch_key_from_device_type(device.type()))) {
    return std::nullopt;
  }
  return at::autocast::get_autocast_dtype(device.type());
}

OwnArithmetic::Pause::Pause(bool tf32) : paused_(latest_own_arithmetic) {
  if (paused_ == nullptr) {
    return;
  }
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - paused_->autocast_;
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  if (tf32) {
    paused_->no_tf32_.reset();
  }
}

OwnArithmetic::Pause::~Pause() {
  if (paused_ != nullptr && !paused_->no_tf32_) {
    paused_->no_tf32_.emplace();
  }
}

}  // namespace fwdgrad::detail
