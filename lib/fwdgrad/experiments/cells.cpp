#include "fwdgrad/experiments/cells.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace fwdgrad::detail {

int64_t Cell::diverged() const { return std::ranges::count_if(outcomes, &Outcome::diverged); }

double Cell::mean(double Outcome::* field) const {
  double sum = 0;
  for (const auto* outcome : outcomes) {
    sum += outcome->diverged ? 0 : outcome->*field;
  }
  const int64_t count = std::ssize(outcomes) - diverged();
  return count > 0 ? sum / static_cast<double>(count) : std::nan("");
}

std::vector<Cell> cells_of(std::span<const Outcome> outcomes) {
  std::map<std::tuple<Method, int64_t, double, int64_t>, std::vector<const Outcome*>> groups;
  for (const auto& outcome : outcomes) {
    const Run& run = outcome.run;
    groups[{run.method, run.population, run.learning_rate, run.width}].push_back(&outcome);
  }

  std::vector<Cell> cells;
  size_t series = 0;
  Run previous{.method = Method::kBackprop, .population = 0};
  for (const auto& [key, repeats] : groups) {
    const Run& run = repeats.front()->run;
    if (run.method != previous.method || run.population != previous.population) {
      ++series;
    }
    cells.push_back({.run = run, .series = series, .outcomes = repeats});
    previous = run;
  }
  return cells;
}

Table summary_table(std::span<const Cell> cells) {
  Table table{{"method", "lr", "width", "diverged", "train loss", "test accuracy", "seconds"}};
  for (const auto& cell : cells) {
    const auto mean = [&](double Outcome::* field, int digits) {
      const double value = cell.mean(field);
      return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, digits);
    };
    table.push_back({cell.run.series_label(), fmt::to_string(cell.run.learning_rate),
                     fmt::to_string(cell.run.width),
                     fmt::format("{} of {}", cell.diverged(), cell.outcomes.size()),
                     mean(&Outcome::train_loss, 3), mean(&Outcome::test_accuracy, 4),
                     mean(&Outcome::train_seconds, 1)});
  }
  return table;
}

}  // namespace fwdgrad::detail
