// Guided ES (Maheswaranathan et al. 2019, arXiv:1806.10230) draws part of each direction from the
// span of a few surrogate gradients. With an orthonormal basis U of k vectors, the covariance is
//
//     C = a I + (1 - a) (D / k) U U^T,
//
// which is D times theirs, so that a direction keeps the length sqrt(D) and sigma its meaning.
#pragma once

#include <memory>

#include "fwdgrad/core/noise.h"
#include "fwdgrad/noise/guide.h"

namespace fwdgrad {

/// Mixes standard directions with Gaussian noise in the span of the surrogates. The option `guide`
/// makes one. For surrogates of your own, make one yourself as the `noise`.
class GuidedNoise final : public LearningNoise {
 public:
  static constexpr const char* kName = "fwdgrad::Guide";

  /// Throws if one of the guide's numbers is out of range.
  explicit GuidedNoise(const Guide& guide, Distribution distribution = Distribution::kGaussian,
                       int64_t rank = 0);

  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override;
  [[nodiscard]] NoiseTraits traits() const override {
    return {.unbiased = guide_.unbiased, .weights_only = true, .follows_gradient = true};
  }
  [[nodiscard]] std::string name() const override { return kName; }
  [[nodiscard]] std::optional<double> variance(const Directions& directions,
                                               const at::Tensor& gradient) const override;

  void update(const NoiseFeedback& feedback) override;
  [[nodiscard]] std::vector<at::Tensor> state() const override { return {surrogates_}; }
  void set_state(std::vector<at::Tensor> state) override { surrogates_ = state.at(0); }

  /// Keeps `gradient`, `[..., D]`, and forgets the oldest surrogate if there are too many.
  void add_surrogate(const at::Tensor& gradient);

 private:
  std::shared_ptr<const Noise> base_;
  Guide guide_;
  /// The latest first: `[k, ..., D]`. It is undefined until there is one.
  at::Tensor surrogates_;
};

}  // namespace fwdgrad
