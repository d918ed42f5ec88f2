// One iteration of Gradientless Descent (Golovin et al., arXiv:1911.06317). For each radius r, it
// moves the m variables by r u / sqrt(m), with a fresh u ~ N(0, I), and keeps the best move if that
// lowers the loss.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "fwdgrad/joint/block.h"
#include "fwdgrad/joint/evaluations.h"

namespace fwdgrad::detail {

/// Each is half the one before.
struct Radii {
  double largest = 0;
  int count = 0;

  /// From `max_radius` down to `min_radius` or just below. Throws, for the class `name`, if none.
  static Radii between(std::string_view name, double max_radius, double min_radius);
};

class RadialSearch {
 public:
  /// If `cache_loss`, an iteration starts from the loss that the last one ended on, unless `moved`
  /// or `fixed` has changed since.
  RadialSearch(Block moved, Block fixed, bool cache_loss);

  /// Returns the loss where it ends.
  double try_radii(const Objective& objective, Radii radii, Tally& tally);

  void forget_loss() { cached_loss_ = kFailedLoss; }

  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive);

 private:
  [[nodiscard]] int64_t fingerprint() const;

  Block moved_;
  Block fixed_;
  bool cache_loss_;
  double cached_loss_ = kFailedLoss;
  int64_t cached_at_ = 0;
};

}  // namespace fwdgrad::detail
