// The perturbations of standard noise, which need not hold the noise that they stand for.
#pragma once

#include <cstdint>
#include <memory>

#include "fwdgrad/core/layout.h"
#include "fwdgrad/core/perturbation.h"
#include "fwdgrad/kernels/stream.h"

namespace fwdgrad::detail {

/// Where one tensor's standard noise is drawn from.
struct NoiseSource {
  /// That of the first member.
  Stream stream;
  int64_t members = 1;
  Layout::Entry entry;
  at::Device device = at::kCPU;

  /// Returns `count` values of the streams from number `first` on, for `some` of the members.
  [[nodiscard]] at::Tensor draw(Members some, int64_t first, int64_t count) const;
};

/// Returns dense noise that is drawn again, a block at a time, whenever it is used.
std::shared_ptr<const Perturbation> streamed_noise(NoiseSource source);

/// Returns low-rank noise on a matrix (Sarkar et al. 2025, arXiv:2511.16652). Each member's is
/// A R^T / sqrt(r), so a layer gives x W^T + (x R) A^T / sqrt(r) for any input x, and no weight has
/// to be formed. The factors have `dtype`, and unless `lazily`, are drawn once and held.
std::shared_ptr<const Perturbation> factor_noise(NoiseSource source, int64_t rank,
                                                 at::ScalarType dtype, bool lazily);

/// From A^T beside R^T, `[..., r, rows + columns]`, returns the noise: `[..., rows, columns]`.
at::Tensor product_of_factors(const at::Tensor& factors, int64_t rows);

}  // namespace fwdgrad::detail
