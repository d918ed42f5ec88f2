// The noise that the pairs of persistent ES carry from one window to the next.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/unrolled/persistent_es.h"

namespace fwdgrad::detail {

/// Directions that are held whole: `[S, ...]` for each parameter.
class HeldDirections : public Directions {
 public:
  HeldDirections(const Directions& like, std::vector<at::Tensor> rows)
      : Directions(like, like.population()), rows_(std::move(rows)) {}

  [[nodiscard]] const std::vector<at::Tensor>& held() const { return rows_; }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override;

 private:
  std::vector<at::Tensor> rows_;
};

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

  CarriedNoise(const Directions& like, std::vector<at::Tensor> noise,
               std::vector<at::Tensor> scores)
      : HeldDirections(like, std::move(noise)),
        scores_(std::make_shared<HeldDirections>(like, std::move(scores))) {}

  [[nodiscard]] const std::shared_ptr<const HeldDirections>& scores() const { return scores_; }

 private:
  std::shared_ptr<const HeldDirections> scores_;
};

}  // namespace fwdgrad::detail
