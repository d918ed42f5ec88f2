// A rule turns the slopes d along the directions E into the coefficients c of the estimate E^T c.
#pragma once

#include <ATen/core/Tensor.h>

#include <variant>

namespace fwdgrad {

/// c = d / S.
struct MeanOfSlopes {};

/// For ES: each loss is replaced by its centred rank (Salimans et al. 2017, arXiv:1703.03864). No
/// increasing transform of the loss changes the estimate, so outliers do no harm. It is biased, and
/// its length does not shrink with the gradient, so the learning rate must.
struct CentredRanks {};

/// The gradient's projection on the span of the directions (Flügel et al. 2024, arXiv:2410.17764),
/// times D / S, which makes it unbiased with a variance of (D / S - 1) |g|^2. It costs S^2 D more.
struct Projection {};

/// SOFO (Yu et al. 2024, NeurIPS 37): a Gauss-Newton step within the span of the directions,
/// c = (K + damping k I)^-1 d, where K is the curvature there and k its largest eigenvalue. It is
/// no estimate of the gradient. The objective must show its outputs, and S copies of them are held.
struct GaussNewton {
  double damping = 1e-3;
};

using Rule = std::variant<MeanOfSlopes, CentredRanks, Projection, GaussNewton>;

/// Maps the losses in the last dimension to their ranks, spaced evenly from -1/2 for the lowest to
/// 1/2. Ties share their mean rank, and those that are not finite tie for last.
at::Tensor centred_ranks(const at::Tensor& losses);

}  // namespace fwdgrad
