#include "fwdgrad/rules/standardised_losses.h"

#include <ATen/TensorOperators.h>

#include <cmath>

namespace fwdgrad {

at::Tensor StandardisedLosses::coefficients(const Readings& readings) const {
  const auto given = readings.losses().to(at::kDouble);
  // Measured from the lowest, losses that tie are exactly zero, and so is their mean.
  const auto lowest = detail::failures_last(given).amin({-2, -1}, /*keepdim=*/true);
  const auto losses = given.where(given.isfinite(), NAN).sub_(lowest);
  const auto mean = losses.nanmean({-2, -1}, /*keepdim=*/true).squeeze(-1);
  const auto count = given.isfinite().sum({-2, -1}).unsqueeze(-1);
  const auto squares = (losses - mean.unsqueeze(-1)).square().nansum({-2, -1}).unsqueeze(-1);
  // A probe that never evaluates f(x) reports the losses' mean, with its rounding.
  const auto centre = readings.loss()
                          .unsqueeze(-1)
                          .to(at::kDouble)
                          .sub(lowest.squeeze(-1))
                          .masked_fill(squares.eq(0), 0);
  const auto differences =
      losses.select(-2, 0) -
      (losses.size(-2) == 2 ? losses.select(-2, 1) : centre.where(centre.isfinite(), mean));
  const auto members = differences.isfinite().sum(-1, /*keepdim=*/true);
  return differences / (members * (squares / (count - 1)).sqrt());
}

}  // namespace fwdgrad
