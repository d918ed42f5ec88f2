#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "apps/joint_descent/experiments/tuning_report.h"
#include "apps/support/report/plot.h"

namespace fwdgrad::apps {
namespace {

/// Each point is the mean over this many training steps.
constexpr int kSmoothedSteps = 50;

std::vector<Point> smoothed_losses(const TuningOutcome& outcome) {
  std::vector<Point> points;
  double sum = 0;
  int steps = 0;
  for (const auto& point : outcome.trace) {
    if (!point.round) {
      sum += point.loss;
      if (++steps % kSmoothedSteps == 0) {
        points.push_back({.x = point.cost, .y = std::exchange(sum, 0) / kSmoothedSteps});
      }
    }
  }
  return points;
}

/// A staircase, from `first` at no cost.
std::vector<Point> history_of(const TuningOutcome& outcome, double TuningPoint::* value,
                              double first) {
  std::vector<Point> points{{.x = 0, .y = first}};
  for (const auto& point : outcome.trace) {
    if (point.round || &point == &outcome.trace.back()) {
      points.push_back({.x = point.cost, .y = points.back().y});
      points.push_back({.x = point.cost, .y = point.*value});
    }
  }
  return points;
}

/// Holds all finite values, with some room. `panel.y` must be logarithmic, or show fractions.
void fit_vertically(Panel& panel) {
  Range range{.low = HUGE_VAL, .high = 0};
  for (const auto& series : panel.series) {
    for (const auto& point : series.points) {
      if (std::isfinite(point.y) && point.y > 0) {
        range = {.low = std::min(range.low, point.y), .high = std::max(range.high, point.y)};
      }
    }
  }
  const double room = panel.y.logarithmic ? 1.3 : 1.01;
  panel.y.range = range.high > 0 ? Range{.low = range.low / room, .high = range.high * room}
                                 : Range{.low = 0.1, .high = 1};
}

}  // namespace

std::string_view key_of(TuningMethod method) {
  constexpr std::array kKeys{"jd", "grid", "race", "fixed", "best-fixed"};
  return kKeys.at(static_cast<size_t>(method));
}

std::string TuningOutcome::label() const {
  return method == TuningMethod::kJd ? fmt::format("jd from {}", first_rate)
                                     : std::string(key_of(method));
}

TuningFiles::TuningFiles(const std::filesystem::path& folder)
    : results_(folder / "results.csv"), curves_(folder / "curves.csv") {
  results_.append(
      "method,test_accuracy,test_loss,validation_loss,repeat,first_lr,last_lr,elu,cost\n");
  curves_.append("first_lr,repeat,cost,move,loss,lr,elu\n");
}

void TuningFiles::add(const TuningOutcome& outcome) {
  results_.append(fmt::format("{},{},{},{},{},{},{},{},{}\n", key_of(outcome.method),
                              outcome.test_accuracy, outcome.test_loss, outcome.validation_loss,
                              outcome.repeat, outcome.first_rate, outcome.last_rate, outcome.elu,
                              outcome.cost));
  std::string text;
  for (const auto& point : outcome.trace) {
    text +=
        fmt::format("{},{},{},{},{:.6g},{:.6g},{:.6g}\n", outcome.first_rate, outcome.repeat,
                    point.cost, point.round ? "tune" : "train", point.loss, point.rate, point.elu);
  }
  curves_.append(text);
}

std::vector<std::vector<TuningOutcome>> group_repeats(std::span<const TuningOutcome> outcomes) {
  std::vector<std::vector<TuningOutcome>> groups;
  for (const auto& outcome : outcomes) {
    const auto found = std::ranges::find(groups, outcome.label(),
                                         [](const auto& group) { return group.front().label(); });
    (found == groups.end() ? groups.emplace_back() : *found).push_back(outcome);
  }
  return groups;
}

void plot_tuning(const TuningProtocol& protocol, std::span<const TuningOutcome> outcomes,
                 const std::filesystem::path& folder) {
  const auto over_time = [&](const char* label) {
    return Panel{.x = {.label = "cost, in training steps",
                       .range = {.low = 0, .high = static_cast<double>(protocol.budget)}},
                 .y = {.label = label, .logarithmic = true}};
  };
  auto loss = over_time("training loss");
  auto rate = over_time("learning rate");
  auto elu = over_time("ELU coefficient");
  Panel accuracy{.y = {.label = "test accuracy"}};
  Figure figure{.title = protocol.forward_only() ? fmt::format("Tuning FG while it trains. S = {}.",
                                                               protocol.population)
                                                 : "Tuning backprop while it trains",
                .columns = protocol.forward_only() ? 3U : 2U};

  for (const auto& group : group_repeats(outcomes)) {
    const bool joint = group.front().method == TuningMethod::kJd;
    const Style style{.group = joint ? 2 * (1 + figure.legend.size()) : 0};
    // However many rates JD starts from, they share the room of three methods and one label.
    const auto starts = static_cast<double>(protocol.starts.size());
    const double room = joint ? std::min(1.0, 3 / starts) : 1;
    const double place = accuracy.x.range.high + (room / 2);
    accuracy.x.range.high += room;
    if (room == 1 || figure.legend.size() == protocol.starts.size() / 2) {
      accuracy.x.ticks.push_back(
          {.position = place, .label = std::string(key_of(group.front().method))});
    }
    for (const auto& outcome : group) {
      accuracy.series.push_back({.style = {.mark = Mark::kDots, .group = style.group},
                                 .points = {{.x = place, .y = outcome.test_accuracy}}});
      if (joint) {
        loss.series.push_back({.style = style, .points = smoothed_losses(outcome)});
        rate.series.push_back(
            {.style = style,
             .points = history_of(outcome, &TuningPoint::rate, outcome.first_rate)});
        elu.series.push_back({.style = style, .points = history_of(outcome, &TuningPoint::elu, 1)});
      }
    }
    if (joint) {
      figure.legend.push_back({.style = style, .label = group.front().label()});
    }
  }
  figure.panels = protocol.forward_only() ? std::vector{loss, rate, accuracy}
                                          : std::vector{loss, rate, elu, accuracy};
  std::ranges::for_each(figure.panels, fit_vertically);
  save_figure(figure, folder, "tuning");
}

}  // namespace fwdgrad::apps
