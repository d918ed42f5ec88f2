// The library's own directions, and a way to reshape them, from which to build a `Noise`.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "fwdgrad/core/noise.h"

namespace fwdgrad {

/// Returns the directions that the options `distribution` and `rank` stand for. Their covariance is
/// the identity, and they are the same on every device and however they are divided into chunks.
std::shared_ptr<const Directions> draw_standard(const DrawContext& context,
                                                Distribution distribution = Distribution::kGaussian,
                                                int64_t rank = 0);

/// Takes a tensor for each perturbed one, and returns tensors of the same shapes.
using Transform = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

/// Returns `base` with `transform` applied to each chunk of members as it is drawn. The first
/// dimension counts the chunk's members, and no member may affect another. The result's
/// `Directions::rescale` applies `rescale`, if given, and then that of `base`. So `rescale` need
/// only correct for this `transform`.
std::shared_ptr<const Directions> transformed(std::shared_ptr<const Directions> base,
                                              Transform transform, Transform rescale = {});

}  // namespace fwdgrad
