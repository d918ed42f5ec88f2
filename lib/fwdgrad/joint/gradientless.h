// Gradientless Descent (Golovin et al., arXiv:1911.06317). Each iteration tries one random move at
// each of several radii, and keeps the best if it lowers the loss. It only compares values, so any
// increasing transform of the loss gives the same iterates. Iterations grow with the dimension.
#pragma once

#include "fwdgrad/joint/closure_optimizer.h"
#include "fwdgrad/joint/radial_search.h"

namespace fwdgrad::optim {

/// The base of `GLDSearch` and `GLDFast`, which differ only in the radii that they try.
class GradientlessDescent : public ClosureOptimizer {
 private:
  friend class GLDFast;
  friend class GLDSearch;

  GradientlessDescent(std::string_view name, const Tunables& variables, bool cache_loss,
                      uint64_t seed);

  [[nodiscard]] virtual detail::Radii radii() const = 0;

  double iterate(const Objective& objective, detail::Tally& tally) override;
  void save_state(torch::serialize::OutputArchive& archive) const override {
    search_.save(archive);
  }
  void load_state(torch::serialize::InputArchive& archive) override { search_.load(archive); }

  detail::RadialSearch search_;
};

/// Set these by name.
struct GLDSearchOptions {
  /// R and r. The radii halve from the first to the second, and each costs one value of the loss.
  double max_radius = 1;
  double min_radius = 0x1p-20;
  /// Reuses the last iteration's loss while the variables are as it left them. That saves one
  /// value, but is wrong if the loss changes between iterations, as with a new batch.
  bool cache_loss = false;
  uint64_t seed = 0;
};

/// Needs no knowledge of the curvature. It moves `Hyperparameters`, or those of some tensors that
/// require gradients, or all if none does. Within an iteration the loss must depend on nothing
/// else.
///
///     optim::GLDSearch gld({x}, {.seed = 7});
///     gld.step([&] { return loss_of(x); });  // Returns the loss at the new x.
class GLDSearch : public GradientlessDescent {
 public:
  explicit GLDSearch(const Tunables& variables, const GLDSearchOptions& options = {});

 private:
  [[nodiscard]] detail::Radii radii() const override { return radii_; }

  detail::Radii radii_;
};

/// Set these by name.
struct GLDFastOptions {
  /// R, about the distance to the minimum.
  double radius = 1;
  /// Q, a bound on the loss's condition number; it has no default. Below 2 it counts as 2.
  double condition_number = 0;
  /// As for `GLDSearchOptions`.
  bool cache_loss = false;
  uint64_t seed = 0;
};

/// As `GLDSearch`, with only the radii within 4 sqrt(Q) of R either way. In n dimensions, R halves
/// every n Q log2(Q) iterations, however well or badly the search is going.
class GLDFast : public GradientlessDescent {
 public:
  GLDFast(const Tunables& variables, const GLDFastOptions& options);

 private:
  [[nodiscard]] detail::Radii radii() const override;

  double radius_;
  double condition_;
};

}  // namespace fwdgrad::optim
