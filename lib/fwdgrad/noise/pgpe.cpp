#include "fwdgrad/noise/pgpe.h"

#include <cmath>

#include "fwdgrad/core/rule.h"

namespace fwdgrad {

PGPENoise::PGPENoise(const PGPENoiseOptions& options) : options_(options) {
  TORCH_CHECK_VALUE(std::isfinite(options.rate) && options.rate > 0,
                    "fwdgrad::PGPENoise: rate must be finite and positive, but is ", options.rate,
                    ".");
  TORCH_CHECK_VALUE(options.max_change > 0 && options.max_change < 1,
                    "fwdgrad::PGPENoise: max_change must be above 0 and below 1, but is ",
                    options.max_change, ".");
}

void PGPENoise::update(const NoiseFeedback& feedback) {
  const Directions& directions = feedback.readings.directions();
  const auto& losses = feedback.readings.losses();
  const auto ranks = centred_ranks(losses.flatten(-2)).view_as(losses).mean(-2);
  const auto weights = ranks.mul(-options_.rate / static_cast<double>(directions.population()));
  const auto change = moments_of(directions, weights, weights).second;
  multiply_scales(directions.layout(),
                  change.clamp_(-options_.max_change, options_.max_change).add_(1));
}

}  // namespace fwdgrad
