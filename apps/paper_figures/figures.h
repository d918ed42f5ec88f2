// The figures of Levi, Nabarro and van der Wilk, at the paper's settings, each with its claims.
// Figure 2 is mnist_compare's. docs/figures.md says where the expected values come from.
#pragma once

#include "apps/paper_figures/figure_result.h"
#include "apps/paper_figures/simulation.h"

namespace fwdgrad::apps {

/// Each asks for the same simulations, in the same order, whatever they return.
using Reproduce = FigureResult (*)(const Simulate&);

/// FG and BP against dimension.
FigureResult figure1(const Simulate& simulate);
/// Momentum and Adam.
FigureResult figure3(const Simulate& simulate);
/// Control variates.
FigureResult figure4(const Simulate& simulate);
/// The search for each learned control variate's beta, on which Figure 4 relies.
FigureResult beta_search(const Simulate& simulate);
/// FG+SG against its two parts.
FigureResult figure5(const Simulate& simulate);
/// The best settings of FG+SG.
FigureResult figure6(const Simulate& simulate);
/// Biased FG.
FigureResult figure7(const Simulate& simulate);

}  // namespace fwdgrad::apps
