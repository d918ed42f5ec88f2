// The noise that the pairs of persistent ES carry from one window to the next.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "fwdgrad/noise/held.h"
#include "fwdgrad/unrolled/persistent_es.h"

namespace fwdgrad::detail {

/// One window's perturbations, with the scores, which are the vectors that the slopes multiply.
class CarriedNoise final : public HeldDirections {
 public:
  /// What the window before left.
  struct Past {
    at::TensorList noise;
    at::TensorList scores;
    /// Its sigma over the present one.
    double sigma_ratio = 1;
    /// For each pair, whether its episode goes on.
    at::Tensor continues;
  };

  /// Combines this window's `fresh` draw with the past, as `variant` says.
  static std::shared_ptr<const CarriedNoise> of(const Directions& fresh, const Past& past,
                                                UnrollVariant variant);

  CarriedNoise(Layout layout, std::vector<at::Tensor> noise, std::vector<at::Tensor> scores)
      : HeldDirections(std::move(layout), std::move(noise)), scores_(std::move(scores)) {}

  [[nodiscard]] const std::vector<at::Tensor>& scores() const { return scores_; }

 private:
  std::vector<at::Tensor> scores_;
};

}  // namespace fwdgrad::detail
