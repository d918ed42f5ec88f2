// A rule turns the slopes d along the directions E into the coefficients c of the estimate E^T c.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <variant>

#include "fwdgrad/core/readings.h"

namespace fwdgrad {

/// What a rule promises, and what it needs. It is always safe to promise nothing.
struct RuleTraits {
  /// With unbiased noise, the estimate's mean is the gradient.
  bool unbiased = false;
  /// The coefficients are a linear function of the slopes alone, so a guess can be subtracted.
  bool linear = false;
  /// They are the slopes over the number of finite ones. Each direction is then added while it is
  /// at hand, which saves drawing it twice and allows the reduced draw.
  bool averages = false;
  /// The estimate is the gradient's projection on the span of the directions, times D / S.
  bool projects = false;
  /// The fewest perturbed losses that it works with. Any number above zero rules out `Dual`.
  int64_t min_losses = 0;
  /// Each slope must be that of the whole loss, which rules out `Plain` and `split_batch`.
  bool needs_exact_slopes = false;
  /// It reads `Readings::curvature`, so the objective must show its outputs.
  bool needs_curvature = false;
};

/// Derive from this, and set `EstimatorOptions::coefficient_rule`, to weigh the directions in a way
/// of your own. docs/adding-a-method.md shows how.
class CoefficientRule {
 public:
  virtual ~CoefficientRule() = default;

  /// Returns c, in the shape of the slopes. A value that is not finite counts as zero. Every rank
  /// calls this, so the result must depend on the readings alone.
  [[nodiscard]] virtual at::Tensor coefficients(const Readings& readings) const = 0;

  [[nodiscard]] virtual RuleTraits traits() const { return {}; }

  /// Stands in errors. By default it is the name of the class.
  [[nodiscard]] virtual std::string name() const { return c10::demangle(typeid(*this).name()); }
};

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

/// The rules that the library has.
using Rule = std::variant<MeanOfSlopes, CentredRanks, Projection, GaussNewton>;

/// Maps the losses in the last dimension to their ranks, spaced evenly from -1/2 for the lowest to
/// 1/2. Ties share their mean rank, and those that are not finite tie for last.
at::Tensor centred_ranks(const at::Tensor& losses);

/// Maps the N losses in the last dimension to utilities that sum to zero. That of the k-th lowest
/// is max(0, ln(N / 2 + 1) - ln k), normalised to sum to 1, less 1 / N. Ties share their mean
/// utility, and those that are not finite tie for last.
at::Tensor nes_utilities(const at::Tensor& losses);

namespace detail {

/// Returns the losses in float64, with positive infinity for each that is not finite.
at::Tensor failures_last(const at::Tensor& losses);

}  // namespace detail

}  // namespace fwdgrad
