// Draws figures with gnuplot.
#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

/// Whether there is a gnuplot: the one found when building, or else one on PATH.
bool can_plot();

/// Writes the script `name`.gp into `folder`. If `can_plot()`, runs it to give `name`.png and
/// `name`.svg, and throws if that fails. Earlier files are replaced only by whole new ones.
/// The `sections` are drawn one below another, each with its legend, under the first one's title.
void save_figure(std::span<const Figure> sections, const std::filesystem::path& folder,
                 const std::string& name);

inline void save_figure(const Figure& figure, const std::filesystem::path& folder,
                        const std::string& name) {
  save_figure(std::span(&figure, 1), folder, name);
}

}  // namespace fwdgrad::apps
