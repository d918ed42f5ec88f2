#include <fmt/format.h>

#include <algorithm>

#include "apps/joint_descent/experiments/sphere_report.h"
#include "apps/support/report/output_file.h"
#include "apps/support/report/plot.h"

namespace fwdgrad::apps {
namespace {

const SphereRun& median_run(const SphereResults& results, const SphereCell& cell) {
  const double median = results.median(cell);
  return *std::ranges::min_element(results.cells.at(cell), {}, [&](const SphereRun& run) {
    return std::abs(static_cast<double>(run.iterations) - median);
  });
}

std::string sphere_name(double condition) {
  return condition == 1 ? "Sphere" : fmt::format("κ = {}", condition);
}

Figure convergence_figure(const SphereResults& results) {
  Figure figure{.title = "The median run, with 30 training variables and n_y hyperparameters",
                .columns = 4};
  for (const auto& row : rows_by_tuned_size()) {
    const auto& first = row.front().cell;
    if (first.method == SphereMethod::kGldFast || !results.cells.contains(first)) {
      continue;
    }
    Panel panel{
        .title = fmt::format("{}, {}", label_of(first.method), sphere_name(first.condition)),
        .x = {.label = "iteration",
              .range = {.low = 1, .high = first.condition == 1 ? 5e3 : 5e4},
              .logarithmic = true},
        .y = {.label = "f", .range = {.low = kSphereTarget, .high = 2}, .logarithmic = true}};
    for (const auto& entry : row) {
      panel.series.push_back({.style = {.group = panel.series.size() + 1},
                              .points = median_run(results, entry.cell).curve});
    }
    figure.panels.push_back(panel);
  }
  for (const int64_t size : kSphereTunedSizes) {
    figure.legend.push_back(
        {.style = {.group = figure.legend.size() + 1}, .label = fmt::format("n_y = {}", size)});
  }
  return figure;
}

Figure scaling_figure(const SphereResults& results) {
  Figure figure{.title = "The median cost of reaching f = 5e-7, with 30 training variables",
                .columns = 2};
  const Axis across{
      .label = "hyperparameters", .range = {.low = 0.9, .high = 55}, .logarithmic = true};
  for (const auto& row : rows_by_tuned_size()) {
    const auto& first = row.front().cell;
    if (!results.cells.contains(first)) {
      continue;
    }
    const bool sphere = first.condition == 1;
    // GLD-Search heads the rows of each condition.
    if (first.method == SphereMethod::kGldSearch) {
      for (const char* label : {"iterations", "values of f"}) {
        const Range shown{.low = sphere ? 5 : 200.0, .high = sphere ? 5e4 : 1e6};
        figure.panels.push_back({.title = sphere_name(first.condition),
                                 .x = across,
                                 .y = {.label = label, .range = shown, .logarithmic = true}});
      }
    }
    const Style style{.mark = Mark::kLineAndDots, .group = 1 + static_cast<size_t>(first.method)};
    auto panel = figure.panels.end() - 2;
    for (const auto count : {&SphereRun::iterations, &SphereRun::values}) {
      auto& series = (panel++)->series.emplace_back(Series{.style = style});
      for (const auto& entry : row) {
        series.points.push_back(
            {.x = static_cast<double>(entry.cell.tuned), .y = results.median(entry.cell, count)});
      }
    }
    if (sphere) {
      figure.legend.push_back({.style = style, .label = std::string(label_of(first.method))});
    }
  }
  return figure;
}

}  // namespace

void save_sphere_results(const SphereResults& results, const std::filesystem::path& folder) {
  const std::string columns = "method,condition,trained,tuned,train_probability,coupled,";
  auto runs_text = columns + "repeat,iterations,values,gradients,converged\n";
  auto curves_text = columns + "iteration,loss\n";
  const auto word = [](bool truth) { return truth ? "yes" : "no"; };
  for (const auto& [cell, runs] : results.cells) {
    const auto key =
        fmt::format("{},{},{},{},{},{}", key_of(cell.method), cell.condition, cell.trained,
                    cell.tuned, cell.train_probability, word(cell.coupled));
    for (size_t i = 0; i < runs.size(); ++i) {
      runs_text += fmt::format("{},{},{},{},{},{}\n", key, i, runs[i].iterations, runs[i].values,
                               runs[i].gradients, word(runs[i].converged));
    }
    for (const auto& point : median_run(results, cell).curve) {
      curves_text += fmt::format("{},{},{}\n", key, point.x, point.y);
    }
  }
  OutputFile(folder / "results.csv").append(runs_text);
  OutputFile(folder / "curves.csv").append(curves_text);
  save_figure(convergence_figure(results), folder, "convergence");
  save_figure(scaling_figure(results), folder, "scaling");
}

}  // namespace fwdgrad::apps
