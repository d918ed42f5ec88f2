// The options of guided noise.
#pragma once

#include <cstdint>

namespace fwdgrad {

/// Guided ES (Maheswaranathan et al. 2019, arXiv:1806.10230), for any probe: part of each direction
/// lies in the span of the latest surrogate gradients. With U an orthonormal basis of k vectors for
/// that span, and C = (mix / D) I + ((1 - mix) / k) U U^T, the estimate's mean is `scale` C g.
struct Guide {
  /// How many surrogates are kept.
  int64_t history = 1;
  /// The share of a direction's squared length that is isotropic: above 0 and at most 1.
  double mix = 0.5;
  double scale = 2;
  /// Multiplies the estimate by the inverse of `scale` C. That removes the bias, but with a good
  /// guide gives more variance than no guide.
  bool unbiased = false;
  /// Whether the surrogates are the past estimates. If not, give them to
  /// `GuidedNoise::add_surrogate`.
  bool from_estimates = true;
};

}  // namespace fwdgrad
