// Some variables, seen as one vector of doubles.
//
// A search in few dimensions takes very many cheap steps, and a LibTorch operator costs more than
// such a step. So the optimisers do their arithmetic in plain memory, and a block carries it to and
// from the tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fwdgrad/joint/hyperparameters.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad::detail {

/// Every span below has `size()` values.
class Block {
 public:
  explicit Block(const Tunables& variables);

  /// Keeps the tensors that require gradients, or all if none does.
  [[nodiscard]] Block unfrozen() const;

  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] size_t size() const { return size_; }
  /// The machine epsilon of the coarsest dtype.
  [[nodiscard]] double epsilon() const;

  void read(std::span<double> point) const;
  /// An undefined `.grad` counts as zero.
  void read_gradient(std::span<double> gradient) const;
  /// Writing what was read restores every bit.
  void write(std::span<const double> point) const;

  /// Brings `point` within any bounds.
  void clamp(std::span<double> point) const;
  /// Whether all of `point` would be finite in the tensors' dtypes.
  [[nodiscard]] bool can_hold(std::span<const double> point) const;
  /// A hash of the present values.
  [[nodiscard]] uint64_t fingerprint() const;

  /// The names and scales of any hyperparameters, for an archive's header.
  [[nodiscard]] std::string describe() const;
  /// These cover hyperparameters only. Tensors are saved by their owner.
  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive) const;

 private:
  std::vector<at::Tensor> tensors_;
  std::optional<Hyperparameters> named_;
  size_t size_ = 0;
};

}  // namespace fwdgrad::detail
