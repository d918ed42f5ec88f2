// LibTorch's forward-mode level.
#pragma once

#include <ATen/ops/_unpack_dual.h>
#include <torch/csrc/autograd/autograd.h>

#include <cstdint>
#include <tuple>

namespace fwdgrad::detail {

/// Tangents live as long as their level. A process has one level at most.
class DualLevel {
 public:
  DualLevel() = default;
  ~DualLevel() { torch::autograd::forward_ad::exit_dual_level(id_); }
  DualLevel(const DualLevel&) = delete;
  DualLevel& operator=(const DualLevel&) = delete;

  [[nodiscard]] int64_t id() const { return static_cast<int64_t>(id_); }

  /// Returns the value and the tangent of `loss`. Throws if it has no tangent.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor> unpack(const at::Tensor& loss) const {
    auto parts = at::_unpack_dual(loss, id());
    TORCH_CHECK_VALUE(std::get<1>(parts).defined(),
                      "fwdgrad::Estimator: the loss depends on no parameter in a differentiable "
                      "way. Compute it inside the closure, without detach(), item() or "
                      "InferenceMode. If it has no derivative, use ES: fwdgrad::Antithetic.");
    return parts;
  }

 private:
  uint64_t id_ = torch::autograd::forward_ad::enter_dual_level();
};

}  // namespace fwdgrad::detail
