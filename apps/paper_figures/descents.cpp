#include "apps/paper_figures/descents.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "apps/support/training/settings.h"
#include "fwdgrad/theory/diagonal.h"
#include "fwdgrad/theory/search.h"
#include "fwdgrad/theory/spherical.h"

namespace fwdgrad::apps {
namespace {

std::optional<theory::Method> exact_model(const Simulation& simulation) {
  if (simulation.optimizer != OptimizerKind::kSgd) {
    return simulation.optimizer == OptimizerKind::kMomentum
               ? std::optional(theory::Method::kMomentum)
               : std::nullopt;
  }
  switch (simulation.method) {
    case Method::kBackprop:
      return theory::Method::kBackprop;
    case Method::kForwardGradient:
      return theory::Method::kForwardGradient;
    case Method::kBiasControl:
      return theory::Method::kBiasControl;
    case Method::kSyntheticControl:
      return theory::Method::kSyntheticControl;
    case Method::kSynthetic:
      return theory::Method::kSynthetic;
    default:
      return std::nullopt;
  }
}

std::vector<double> spectrum(const Simulation& simulation) {
  return simulation.dimension == 1 ? std::vector{1.0}
                                   : detail::geometric_grid(simulation.smallest_eigenvalue, 1,
                                                            static_cast<int>(simulation.dimension));
}

double expected_loss(const Simulation& simulation, double learning_rate, double first_loss) {
  const auto method = exact_model(simulation);
  if (method && simulation.smallest_eigenvalue == 1) {
    const double variance = theory::variance_constant({.dimension = simulation.dimension});
    const theory::Spherical model(
        {.method = *method, .variance = variance, .beta = simulation.beta});
    return first_loss * model.expected_loss_ratio(learning_rate, simulation.steps);
  }
  if (method == theory::Method::kForwardGradient && simulation.start == Start::kOnes) {
    return theory::Diagonal({.eigenvalues = spectrum(simulation)})
        .expected_loss(learning_rate, simulation.steps,
                       std::vector<double>(simulation.dimension, 1));
  }
  return std::nan("");
}

/// A method keeps its colour from panel to panel. Backprop is black.
size_t group_for(Figure& figure, const Descents& descents) {
  const auto label = descents.label();
  const auto found = std::ranges::find(figure.legend, label, &LegendEntry::label);
  if (found != figure.legend.end()) {
    return found->style.group;
  }
  size_t group = 0;
  if (descents.simulation().method != Method::kBackprop) {
    group =
        1 + std::ranges::count_if(figure.legend, [](const auto& e) { return e.style.group > 0; });
  }
  figure.legend.push_back({.style = {.mark = Mark::kLine, .group = group}, .label = label});
  return group;
}

void draw(const Descents& descents, size_t group, Panel& panel) {
  Series band{.style = {.mark = Mark::kBand, .group = group}};
  Series theory{.style = {.mark = Mark::kDashes, .group = group}};
  Series means{.style = {.mark = Mark::kLine, .group = group}};
  Series runs{.style = {.mark = Mark::kSpecks, .group = group}};
  for (size_t i = 0; i < descents.size(); ++i) {
    const double x = descents.learning_rate(i);
    const double mean = descents.mean(i);
    const double deviation = descents.deviation(i);
    band.points.push_back({.x = x, .y = mean - deviation, .y_end = mean + deviation});
    theory.points.push_back({.x = x, .y = descents.theory(i)});
    means.points.push_back({.x = x, .y = mean});
    for (const double loss : descents.runs(i)) {
      runs.points.push_back({.x = x, .y = std::log10(loss)});
    }
  }
  panel.series.insert(panel.series.end(), {band, means, runs, theory});
}

}  // namespace

Descents::Descents(const Simulate& simulate, Simulation simulation)
    : simulation_(std::move(simulation)), losses_(simulate(simulation_)) {
  const double first = std::pow(10.0, first_loss());
  for (const double learning_rate : simulation_.learning_rates) {
    theory_.push_back(std::log10(expected_loss(simulation_, learning_rate, first)));
  }
}

std::string Descents::label() const {
  if (simulation_.optimizer == OptimizerKind::kMomentum) {
    return fmt::format("momentum {}", simulation_.beta);
  }
  return simulation_.optimizer == OptimizerKind::kAdam
             ? "FG+Adam"
             : std::string(traits(simulation_.method).label);
}

double Descents::first_loss() const {
  const auto eigenvalues = spectrum(simulation_);
  const double curvature = simulation_.start == Start::kOnes
                               ? std::reduce(eigenvalues.begin(), eigenvalues.end())
                               : eigenvalues.front();
  return std::log10(curvature / 2);
}

double Descents::mean(size_t i) const {
  double sum = 0;
  for (const double loss : losses_[i]) {
    sum += std::log10(loss);
  }
  return std::isnan(sum) ? HUGE_VAL : sum / static_cast<double>(losses_[i].size());
}

double Descents::deviation(size_t i) const {
  const double centre = mean(i);
  double sum = 0;
  for (const double loss : losses_[i]) {
    sum += std::pow(std::log10(loss) - centre, 2);
  }
  return std::sqrt(sum / static_cast<double>(losses_[i].size() - 1));
}

size_t Descents::best_index() const {
  size_t best = 0;
  for (size_t i = 1; i < size(); ++i) {
    best = mean(i) < mean(best) ? i : best;
  }
  return best;
}

double Descents::gap_to_theory(Range range) const {
  double widest = std::nan("");
  for (size_t i = 0; i < size(); ++i) {
    if (theory(i) > range.low && theory(i) < range.high) {
      widest = std::fmax(widest, std::abs(mean(i) - theory(i)));
    }
  }
  return widest;
}

void Descents::claim_best(Claims& claims, const std::string& where, double expected,
                          double tolerance, std::optional<double> at) const {
  const auto statement = fmt::format("best lg y of {}{}", label(), where);
  if (!at) {
    claims.near(statement, expected, tolerance, best());
    return;
  }
  const double found = learning_rate(best_index());
  const double points = std::log(found / *at) / std::log(learning_rate(1) / learning_rate(0));
  claims.add(statement, fmt::format("{} +- {} near {}", expected, tolerance, *at),
             fmt::format("{:.2f} at {:.2g}", best(), found),
             std::abs(best() - expected) <= tolerance && std::abs(points) < 2.5);
}

void Descents::record(FigureResult& result, size_t number) const {
  std::string method(name_of(simulation_.method));
  if (simulation_.optimizer != OptimizerKind::kSgd) {
    method += fmt::format("+{}", name_of(simulation_.optimizer));
  }
  for (size_t i = 0; i < size(); ++i) {
    Datum datum{.panel = number,
                .method = method,
                .dimension = simulation_.dimension,
                .steps = simulation_.steps,
                .learning_rate = learning_rate(i),
                .beta = simulation_.beta > 0 ? std::optional(simulation_.beta) : std::nullopt,
                .quantity = "expected_loss",
                .value = std::pow(10.0, theory(i))};
    if (!std::isnan(datum.value)) {
      result.data.push_back(datum);
    }
    datum.quantity = "final_loss";
    for (size_t run = 0; run < losses_[i].size(); ++run) {
      datum.repeat = run;
      datum.value = losses_[i][run];
      result.data.push_back(datum);
    }
  }
}

Axis loss_axis(Range range) {
  Axis axis{.label = "final loss", .range = range};
  const int stride = 5 * static_cast<int>(std::ceil((range.high - range.low) / 40));
  const int step = range.high - range.low > 9 ? stride : 1;
  for (int power = step * static_cast<int>(range.low / step); power <= range.high; power += step) {
    axis.ticks.push_back({.position = static_cast<double>(power),
                          .label = power == 0 ? "1" : fmt::format("1e{}", power)});
  }
  return axis;
}

void add_panel(FigureResult& result, const DescentsPanel& panel) {
  const auto& rates = panel.methods.front()->simulation().learning_rates;
  Panel drawn{.title = panel.title,
              .x = {.label = "learning rate α",
                    .range = {.low = panel.logarithmic ? rates.front() / 1.1 : 0,
                              .high = rates.back() * (panel.logarithmic ? 1.1 : 1.03)},
                    .logarithmic = panel.logarithmic},
              .y = loss_axis({.low = panel.floor, .high = 0})};
  for (const auto* descents : panel.methods) {
    draw(*descents, group_for(result.figure, *descents), drawn);
    descents->record(result, result.figure.panels.size() + 1);
  }
  result.figure.panels.push_back(std::move(drawn));
}

void explain_marks(Figure& figure) {
  figure.legend.insert(figure.legend.end(),
                       {{.style = {.mark = Mark::kSpecks}, .label = "a run"},
                        {.style = {.mark = Mark::kBand}, .label = "mean ± s.d. of log"},
                        {.style = {.mark = Mark::kDashes}, .label = "exact theory"}});
}

}  // namespace fwdgrad::apps
