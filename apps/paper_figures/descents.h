// A simulation's final losses beside the exact theory, and the panel that shows them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "apps/paper_figures/figure_result.h"
#include "apps/paper_figures/simulation.h"

namespace fwdgrad::apps {

/// Losses here are log10 of y_T, written lg y, and are indexed by learning rate.
class Descents {
 public:
  Descents(const Simulate& simulate, Simulation simulation);

  [[nodiscard]] const Simulation& simulation() const { return simulation_; }
  [[nodiscard]] size_t size() const { return losses_.size(); }
  [[nodiscard]] double learning_rate(size_t i) const { return simulation_.learning_rates[i]; }
  /// y_T itself, of each run.
  [[nodiscard]] const std::vector<double>& runs(size_t i) const { return losses_[i]; }

  [[nodiscard]] std::string label() const;
  [[nodiscard]] double first_loss() const;
  [[nodiscard]] double mean(size_t i) const;
  [[nodiscard]] double deviation(size_t i) const;
  /// lg E[y_T], or NaN for a method with no exact theory.
  [[nodiscard]] double theory(size_t i) const { return theory_[i]; }

  /// The learning rate with the lowest mean, and that mean.
  [[nodiscard]] size_t best_index() const;
  [[nodiscard]] double best() const { return mean(best_index()); }

  /// The widest gap between the mean and the theory, wherever the theory is within `range`.
  [[nodiscard]] double gap_to_theory(Range range) const;

  /// Claims the best mean, and if one is given, its learning rate to within two points of the grid.
  void claim_best(Claims& claims, const std::string& where, double expected, double tolerance,
                  std::optional<double> at = std::nullopt) const;

  /// Adds the runs and the theory to the CSV, as those of panel `number`.
  void record(FigureResult& result, size_t number) const;

 private:
  Simulation simulation_;
  FinalLosses losses_;
  std::vector<double> theory_;
};

/// The axis of lg y, labelled as y.
Axis loss_axis(Range range);

struct DescentsPanel {
  std::string title;
  bool logarithmic = true;
  /// The panel shows losses from this lg y up to 1.
  double floor = -35;
  std::vector<const Descents*> methods{};
};

/// Adds a panel of y_T against the learning rate, with its data and its legend entries.
void add_panel(FigureResult& result, const DescentsPanel& panel);

/// Ends the legend with what the marks of such panels mean.
void explain_marks(Figure& figure);

}  // namespace fwdgrad::apps
