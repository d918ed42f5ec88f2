// Lets a closure run on stand-ins for its module's tensors, without touching the module.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <unordered_map>
#include <unordered_set>

namespace fwdgrad::detail {

/// While one exists, it sees every LibTorch operator that its thread calls, and
/// - replaces each tensor given to `substitute` by its stand-in;
/// - keeps normalisation layers from updating their running statistics;
/// - steers recurrent layers and attention to kernels that carry tangents.
class Interposer {
 public:
  Interposer();
  ~Interposer();
  Interposer(const Interposer&) = delete;
  Interposer& operator=(const Interposer&) = delete;

  void substitute(const at::Tensor& original, at::Tensor stand_in);

  /// As `substitute`, and refuses earlier views of `parameter`, which would escape the stand-in.
  void probe(const at::Tensor& parameter, at::Tensor stand_in);

  /// Returns the stand-in for `tensor`, or `tensor` if it has none.
  [[nodiscard]] at::Tensor resolve(const at::Tensor& tensor) const;

  /// Whether an update of running statistics was held back.
  bool held_statistics = false;

 private:
  std::unordered_map<const c10::TensorImpl*, at::Tensor> stand_ins_;
  std::unordered_set<const c10::TensorImpl*> probed_;
  Interposer* outer_;
  c10::impl::IncludeDispatchKeyGuard dispatch_;
};

}  // namespace fwdgrad::detail
