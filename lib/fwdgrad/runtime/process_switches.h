// LibTorch's choices of kernels that belong to the whole process.
#pragma once

#include <ATen/Context.h>

namespace fwdgrad::detail {

/// Turns off the fused kernels of recurrent layers and attention for as long as it lives.
class UnfusedKernels {
 public:
  UnfusedKernels() {
    set({});
    outermost_ = outermost_ != nullptr ? outermost_ : this;
  }
  ~UnfusedKernels() {
    set(before_);
    outermost_ = outermost_ != this ? outermost_ : nullptr;
  }
  UnfusedKernels(const UnfusedKernels&) = delete;
  UnfusedKernels& operator=(const UnfusedKernels&) = delete;

  /// Whether the user has left oneDNN on, whatever this thread's guards have done since.
  static bool user_allows_mkldnn() {
    return outermost_ != nullptr ? outermost_->before_.mkldnn
                                 : at::globalContext().userEnabledMkldnn();
  }

 private:
  struct Switches {
    bool mkldnn = false;
    bool cudnn = false;
    bool flash_attention = false;
    bool efficient_attention = false;
    bool cudnn_attention = false;
  };

  static Switches get() {
    const auto& context = at::globalContext();
    return {.mkldnn = context.userEnabledMkldnn(),
            .cudnn = context.userEnabledCuDNN(),
            .flash_attention = context.userEnabledFlashSDP(),
            .efficient_attention = context.userEnabledMemEfficientSDP(),
            .cudnn_attention = context.userEnabledCuDNNSDP()};
  }

  static void set(const Switches& switches) {
    auto& context = at::globalContext();
    context.setUserEnabledMkldnn(switches.mkldnn);
    context.setUserEnabledCuDNN(switches.cudnn);
    context.setSDPUseFlash(switches.flash_attention);
    context.setSDPUseMemEfficient(switches.efficient_attention);
    context.setSDPUseCuDNN(switches.cudnn_attention);
  }

  static inline thread_local const UnfusedKernels* outermost_ = nullptr;
  Switches before_ = get();
};

/// While any exists, no kernel rounds float32 to TF32 or bfloat16. cuDNN does so by default, and
/// the 10 bits that are left hide a small perturbation. LibTorch's older switches throw if they are
/// read meanwhile, so hold one round an operator of a closure, and never round the whole closure.
class FullPrecisionKernels {
 public:
  FullPrecisionKernels();
  ~FullPrecisionKernels();
  FullPrecisionKernels(const FullPrecisionKernels&) = delete;
  FullPrecisionKernels& operator=(const FullPrecisionKernels&) = delete;
};

}  // namespace fwdgrad::detail
