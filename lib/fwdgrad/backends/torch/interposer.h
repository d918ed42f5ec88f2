// Lets a closure run on stand-ins for its module's tensors, without touching the module.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "fwdgrad/backends/torch/script.h"

namespace c10 {
struct IValue;
}  // namespace c10

namespace fwdgrad::detail {

class Interposer;

/// One operator of a closure, once it has run.
struct Call {
  /// Such as "aten::addmm".
  std::string_view name;
  /// As the closure gave them, with no stand-ins.
  std::span<const c10::IValue> arguments;
  /// The closure gets whatever is left here.
  std::span<c10::IValue> results;
  const Interposer& interposer;
};

/// Follows the operators of a closure. Those that it calls itself are not interposed.
class Tap {
 public:
  virtual ~Tap() = default;

  /// These come before and after each run of the closure.
  virtual void start() {}
  virtual void finish() {}
  virtual void see(const Call& call) = 0;
};

/// While one exists, it sees every LibTorch operator that its thread calls, and
/// - replaces each tensor given to `substitute` by its stand-in;
/// - keeps normalisation layers from updating their running statistics;
/// - steers recurrent layers, attention and dropout to kernels that carry tangents and batch.
class Interposer {
 public:
  Interposer();
  ~Interposer();
  Interposer(const Interposer&) = delete;
  Interposer& operator=(const Interposer&) = delete;

  void substitute(const at::Tensor& original, at::Tensor stand_in);

  /// Asks `stand_in` at each use of `parameter`. Refuses earlier views of it, which would escape.
  void probe(const at::Tensor& parameter, std::function<at::Tensor()> stand_in);

  /// Returns the stand-in for `tensor`, or `tensor` if it has none.
  [[nodiscard]] at::Tensor resolve(const at::Tensor& tensor) const;

  std::vector<Tap*> taps;
  /// Whether the taps see the parts of recurrent layers and attention, in place of the whole.
  bool opens_fused_operators = false;
  /// Whether an update of running statistics was held back.
  bool held_statistics = false;
  ScriptCheck script;

 private:
  std::unordered_map<const c10::TensorImpl*, at::Tensor> stand_ins_;
  std::unordered_map<const c10::TensorImpl*, std::function<at::Tensor()>> probed_;
  Interposer* outer_;
  c10::impl::IncludeDispatchKeyGuard dispatch_;
};

}  // namespace fwdgrad::detail
