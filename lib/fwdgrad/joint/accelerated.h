// Accelerated Joint Descent, reconstructed from the proof in Zhang's "Joint Descent", after
// Nesterov and Spokoiny's "Random Gradient-Free Minimization of Convex Functions". For z = (x, y),
// a coin picks an unbiased estimate g of the gradient: that in x over p, or a finite difference in
// y along a random direction over 1 - p. With h = 1 / (rho beta) and a = sqrt(alpha / beta) / rho:
//
//     w = (z + a v) / (1 + a),   z' = w - h g(w),   v' = (1 - a) v + a w - (a / alpha) g(w)
#pragma once

#include <span>
#include <vector>

#include "fwdgrad/joint/closure_optimizer.h"
#include "fwdgrad/joint/gradient_feed.h"

namespace fwdgrad::optim {

/// Ways to bound rho = E|g|^2 / |gradient|^2 for n hyperparameters. Iterations grow with rho.
enum class VarianceBound : uint8_t {
  /// 4 (n + 4) / min(p, 1 - p), which is the paper's at p = 1 / 2.
  kSafe,
  /// max(1 / p, (n + 2) / (1 - p)), which is exact as the smoothing goes to zero.
  kTight,
};

/// Set these by name.
struct AcceleratedJointDescentOptions {
  /// alpha and beta, the least and the greatest curvature of the loss. They have no defaults.
  double strong_convexity = 0;
  double smoothness = 0;
  VarianceBound variance_bound = VarianceBound::kSafe;
  /// rho itself, at least 1, or 0 to take the bound. The bounds assume an exact gradient in x.
  double variance_constant = 0;
  /// p. The tight bound is least at 1 / (n + 3).
  double train_probability = 0.5;
  /// eta, the length of the finite difference. The loss stalls at a floor that grows as its square.
  double smoothing = 1e-4;
  uint64_t seed = 0;
};

/// For a strongly convex loss of known curvature, which need not fall at every iteration.
///
/// A step returns the loss at w, and leaves z in the variables. If a measurement or the new z is
/// not finite, z stays and the momentum restarts. The arithmetic is in float64 on the CPU. Bounds
/// are kept by clamping, which the proof does not cover.
class AcceleratedJointDescent : public ClosureOptimizer {
 public:
  /// Trains those of `trained` that require gradients, or all if none does.
  AcceleratedJointDescent(const std::vector<at::Tensor>& trained, const Tunables& tuned,
                          const AcceleratedJointDescentOptions& options, GradientFeed feed = {});

  /// rho, as given or from the bound.
  [[nodiscard]] double variance_constant() const { return options_.variance_constant; }

  /// v, flattened: the trained variables, then the tuned. Empty while it equals z.
  [[nodiscard]] std::span<const double> momentum_point() const { return v_; }

  /// Sets v to z. Call it after moving the variables yourself.
  void restart() { v_.clear(); }

 private:
  double iterate(const Objective& objective, detail::Tally& tally) override;
  void save_state(torch::serialize::OutputArchive& archive) const override;
  void load_state(torch::serialize::InputArchive& archive) override;

  /// Each fills its part of `g` at the present variables, and returns the loss there.
  double measure_trained(const Objective& objective, detail::Tally& tally, std::span<double> g);
  double measure_tuned(const Objective& objective, detail::Tally& tally, std::span<double> g) const;

  void write(std::span<const double> point) const;
  [[nodiscard]] bool can_hold(std::span<const double> point) const;

  AcceleratedJointDescentOptions options_;
  GradientFeed feed_;
  std::vector<double> v_;
};

}  // namespace fwdgrad::optim
