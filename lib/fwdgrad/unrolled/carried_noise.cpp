#include "fwdgrad/unrolled/carried_noise.h"

#include <algorithm>

namespace fwdgrad::detail {

std::shared_ptr<const CarriedNoise> CarriedNoise::of(const Directions& fresh, const Past& past,
                                                     UnrollVariant variant) {
  auto noise = fresh.members(0, fresh.population());
  for (auto& rows : noise) {
    rows = rows.to(c10::promoteTypes(rows.scalar_type(), at::kFloat));
  }
  auto scores = fresh.rescale(noise);
  TORCH_CHECK_VALUE(
      past.noise.empty() ||
          std::ranges::equal(past.noise, noise, {}, &at::Tensor::sizes, &at::Tensor::sizes),
      "fwdgrad::PersistentES: the trainable parameters have changed since the last "
      "window. Other ones need a new PersistentES.");

  const auto on_device = past.continues.to(fresh.layout().device);
  // A perturbation is sigma times the noise, and a score is the noise over sigma. So the past's are
  // converted to the present sigma in opposite ways.
  for (size_t i = 0; variant != UnrollVariant::kTruncated && i < past.noise.size(); ++i) {
    const auto continues = per_problem(on_device, noise[i]);
    const auto earlier = past.scores[i].to(scores[i]).div(past.sigma_ratio);
    if (variant == UnrollVariant::kNoiseReuse) {
      noise[i] = past.noise[i].to(noise[i]).mul(past.sigma_ratio).where(continues, noise[i]);
      scores[i] = earlier.where(continues, scores[i]);
    } else {
      scores[i] = earlier.where(continues, 0).add_(scores[i]);
    }
  }
  return std::make_shared<CarriedNoise>(fresh.layout(), std::move(noise), std::move(scores));
}

}  // namespace fwdgrad::detail
