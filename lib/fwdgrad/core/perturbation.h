// A member of the population is one direction, with the losses that are measured along it. A
// perturbation is the noise that some members put on one tensor, however that noise is stored.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "fwdgrad/core/lazy_tensor.h"

namespace fwdgrad::detail {

struct OffsetUse;

/// Consecutive members of a population: at least one.
struct Members {
  int64_t first = 0;
  int64_t count = 1;
};

class Perturbation {
 public:
  virtual ~Perturbation() = default;

  /// Returns the noise in the tensor's own shape and dtype: `[members, ...]`. Do not change it.
  [[nodiscard]] virtual at::Tensor formed() const = 0;

  /// Returns the members' noise, summed with `coefficients`, `[members, problems...]`, in at least
  /// 32 bits. Undefined coefficients stand for the noise of a single member, which must not be
  /// changed.
  [[nodiscard]] virtual LazyTensor sum(const at::Tensor& coefficients) const = 0;

  /// Returns the factors of low-rank noise, as `OffsetUse::add_low_rank` takes them. They are
  /// undefined for any other noise.
  [[nodiscard]] virtual at::Tensor factors() const { return {}; }

  /// For noise on a layer's weight: adds what the noise does to the layer's `outputs`, which are
  /// contiguous and `[members, ...]`. Only noise that is stored for that purpose can do so.
  virtual void add_offsets(const OffsetUse& use, const at::Tensor& outputs) const;
};

/// Noise that is held as a tensor, `[members, ...]`.
class HeldNoise : public Perturbation {
 public:
  explicit HeldNoise(at::Tensor values) : values_(std::move(values)) {}

  [[nodiscard]] at::Tensor formed() const override { return values_; }
  [[nodiscard]] LazyTensor sum(const at::Tensor& coefficients) const override;

 private:
  at::Tensor values_;
};

/// The members that are handled together, with a perturbation for each perturbed tensor.
struct Chunk {
  Members members;
  std::vector<std::shared_ptr<const Perturbation>> parts{};

  [[nodiscard]] std::vector<at::Tensor> formed() const;
};

/// Does `LazyTensor::add_rows` for the sum of `noise`, `[members, rows, columns]`, as
/// `Perturbation::sum` defines it.
at::Tensor add_weighted(const at::Tensor& sum, const at::Tensor& noise,
                        const at::Tensor& coefficients);

}  // namespace fwdgrad::detail
