// Standard noise in pieces, for a step that must never hold a whole direction.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/noise/factors.h"
#include "fwdgrad/noise/noise_tensor.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// One parameter's noise for some members, a block of its values at a time. The directions must be
/// Gaussian or Rademacher ones for a single problem, and must outlive it.
class BlockNoise {
 public:
  /// With `coefficients`, one for each member, a block is the members' weighted sum. Without them,
  /// there must be one member.
  BlockNoise(const Directions& directions, size_t place, Members members,
             const at::Tensor& coefficients = {})
      : sampler_(*Sampler::of(directions)),
        place_(place),
        members_(members),
        coefficients_(coefficients) {
    if (has_factors(directions, place)) {
      const auto drawn = factors(directions, place, members);
      const Factors parts(drawn, directions.layout().entries[place].shape.front());
      left_ = parts.weighted_left(coefficients.defined() ? coefficients : drawn.new_ones({1}));
      right_ = parts.right.flatten(0, 1);
    }
  }

  static bool has_factors(const Directions& directions, size_t place) {
    return Sampler::of(directions)->factors > 0 &&
           directions.layout().entries[place].shape.size() > 1;
  }

  /// Returns a matrix's part of what `Sampler::factor_directions` draws.
  static at::Tensor factors(const Directions& directions, size_t place, Members members) {
    const Sampler& sampler = *Sampler::of(directions);
    const Layout::Entry& entry = directions.layout().entries[place];
    const int64_t sides = entry.shape.front() + (entry.size() / entry.shape.front());
    return noise_tensor(sampler.stream(members.first, place), members.count,
                        sampler.factors * sides, directions.layout().device)
        .view({members.count, sampler.factors, sides})
        .to(c10::promoteTypes(entry.dtype, at::kFloat));
  }

  /// Every block but the last must have this many values.
  [[nodiscard]] int64_t block_values() const {
    const int64_t unit = right_.defined() ? right_.size(1) : 1;
    return std::max<int64_t>(kBlockValues / unit, 1) * unit;
  }

  /// Returns the noise for `block`, which starts at value number `first` of the parameter.
  [[nodiscard]] at::Tensor operator()(int64_t first, const at::Tensor& block) const {
    if (right_.defined()) {
      const auto left = left_.narrow(0, first / right_.size(1), block.numel() / right_.size(1));
      return (left.size(1) == 1 ? left.mul(right_) : left.mm(right_)).view(-1);
    }
    if (!coefficients_.defined()) {
      return entries(members_.first, first, block);
    }
    const auto dtype = c10::promoteTypes(block.scalar_type(), at::kFloat);
    auto sum = block.new_zeros(block.sizes(), dtype);
    for (int64_t i = 0; i < members_.count; ++i) {
      sum.addcmul_(entries(members_.first + i, first, block).to(dtype), coefficients_[i]);
    }
    return sum;
  }

 private:
  /// Values of noise made at a time: whole groups of any kind, and few enough to stay in cache.
  static constexpr int64_t kBlockValues = 128 * values_per_group(NoiseKind::kSign);

  [[nodiscard]] at::Tensor entries(int64_t member, int64_t first, const at::Tensor& block) const {
    Stream stream = sampler_.stream(member, place_);
    stream.first_group = first / values_per_group(stream.noise);
    return noise_tensor(stream, 1, block.numel(), block.device())[0].to(block.scalar_type());
  }

  const Sampler& sampler_;
  size_t place_;
  Members members_;
  at::Tensor coefficients_;
  /// For a matrix with low-rank noise, two factors of what a block is taken from.
  at::Tensor left_;
  at::Tensor right_;
};

}  // namespace fwdgrad::detail
