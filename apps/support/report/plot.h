// Draws figures with gnuplot.
#pragma once

#include <filesystem>
#include <string>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// Whether there is a gnuplot: the one found when building, or else one on PATH.
bool can_plot();

/// Writes the script `name`.gp into `folder`. If `can_plot()`, runs it to give `name`.png and
/// `name`.svg, and throws if that fails.
void save_figure(const Figure& figure, const std::filesystem::path& folder,
                 const std::string& name);

}  // namespace fwdgrad::apps
