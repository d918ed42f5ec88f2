// Keeps the caller's reduced precision out of the library's own arithmetic.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

namespace fwdgrad::detail {

/// While one exists, its thread records no backward graph, and uses neither autocast nor TF32
/// matrix products. Those would round the sums and factorisations of an estimate.
class OwnArithmetic {
 public:
  OwnArithmetic();
  ~OwnArithmetic();
  OwnArithmetic(const OwnArithmetic&) = delete;
  OwnArithmetic& operator=(const OwnArithmetic&) = delete;

  /// Returns the dtype to which the caller's autocast rounds float32 on `device`, if it is on.
  static std::optional<at::ScalarType> callers_autocast(at::Device device);

  /// While one exists, the caller's autocast is back, and with `tf32` the caller's matrix products.
  class Pause {
   public:
    explicit Pause(bool tf32);
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    OwnArithmetic* paused_;
    c10::impl::ForceDispatchKeyGuard keys_;
  };

 private:
  OwnArithmetic* outer_;
  /// The dispatch keys of the devices on which the caller has autocast on.
  c10::DispatchKeySet autocast_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  std::optional<at::NoTF32Guard> no_tf32_{std::in_place};
  at::NoGradGuard no_graph_;
};

}  // namespace fwdgrad::detail
