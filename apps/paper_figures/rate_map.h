// A method's exact rate rho on a grid of learning rates and betas, with one Gaussian direction.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "apps/paper_figures/figure_result.h"
#include "fwdgrad/theory/spherical.h"

namespace fwdgrad::apps {

class RateMap {
 public:
  struct Entry {
    double alpha = 0;
    double beta = 0;
    double rho = 0;
  };

  /// Each grid has 100 points, evenly spaced in their logarithm.
  RateMap(theory::Method method, int64_t dimension, Range alphas, Range betas);

  /// The lowest rho at each beta, in order.
  [[nodiscard]] const std::vector<Entry>& best_by_beta() const { return best_by_beta_; }
  [[nodiscard]] Entry best() const;
  /// Plain FG's best, off the grid.
  [[nodiscard]] theory::Optimum plain() const { return plain_; }

  /// A curve for each beta, or for each alpha, with plain FG's best as dashed lines.
  [[nodiscard]] Panel against_alpha(std::string title, Range rho) const;
  [[nodiscard]] Panel against_beta(std::string title, Range rho) const;

  /// Adds every rho to the CSV, as those of panel `number`.
  void record(FigureResult& result, size_t number, const std::string& method) const;

  /// Claims where the lowest rho is.
  void claim_best(Claims& claims, Entry expected) const;

 private:
  [[nodiscard]] Panel panel(std::string title, Range rho, bool alpha_across) const;

  int64_t dimension_;
  Range alphas_;
  Range betas_;
  theory::Optimum plain_;
  /// A row for each beta.
  std::vector<std::vector<Entry>> entries_;
  std::vector<Entry> best_by_beta_;
};

}  // namespace fwdgrad::apps
