#include "apps/mnist_compare/experiments/cells.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {
namespace {

std::string digits_or_dash(double value, int digits) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, digits);
}

std::string width_or_dash(const Run& run) {
  return run.width > 0 ? fmt::to_string(run.width) : "-";
}

/// Over all of a cell's diagnoses, in three digits.
std::string mean_diagnosis(const Cell& cell, double DiagnosisPoint::* field) {
  double sum = 0;
  double count = 0;
  for (const auto* outcome : cell.outcomes) {
    for (const auto& point : outcome->diagnoses) {
      sum += point.*field;
      ++count;
    }
  }
  return count == 0 || std::isnan(sum) ? "-" : fmt::format("{:.3g}", sum / count);
}

}  // namespace

int64_t Cell::diverged() const { return std::ranges::count_if(outcomes, &Outcome::diverged); }

double Cell::mean(double Outcome::* field) const {
  double sum = 0;
  for (const auto* outcome : outcomes) {
    sum += outcome->diverged ? 0 : outcome->*field;
  }
  const int64_t count = std::ssize(outcomes) - diverged();
  return count > 0 ? sum / static_cast<double>(count) : std::nan("");
}

double Cell::spread(double Outcome::* field) const {
  const double centre = mean(field);
  double sum = 0;
  for (const auto* outcome : outcomes) {
    sum += outcome->diverged ? 0 : std::pow(outcome->*field - centre, 2);
  }
  const int64_t count = std::ssize(outcomes) - diverged();
  return count > 1 ? std::sqrt(sum / static_cast<double>(count - 1)) : std::nan("");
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

std::vector<std::vector<Cell>> in_sections(std::span<const Cell> cells) {
  const size_t series = std::max<size_t>(cells.back().series, 1);
  std::vector<std::vector<Cell>> sections((series + kColouredGroups - 1) / kColouredGroups);
  for (size_t i = 0; i < sections.size(); ++i) {
    const size_t before = series * i / sections.size();
    const size_t last = series * (i + 1) / sections.size();
    for (const auto& cell : cells) {
      if (cell.series == 0 || (cell.series > before && cell.series <= last)) {
        sections[i].push_back(cell);
        sections[i].back().series -= cell.series == 0 ? 0 : before;
      }
    }
  }
  return sections;
}

Table summary_table(std::span<const Cell> cells) {
  Table table{{"method", "lr", "width", "diverged", "train loss", "test accuracy", "seconds"}};
  for (const auto& cell : cells) {
    const auto mean = [&](double Outcome::* field, int digits) {
      return digits_or_dash(cell.mean(field), digits);
    };
    table.push_back({cell.label(), fmt::to_string(cell.run.learning_rate), width_or_dash(cell.run),
                     fmt::format("{} of {}", cell.diverged(), cell.outcomes.size()),
                     mean(&Outcome::train_loss, 3), mean(&Outcome::test_accuracy, 4),
                     mean(&Outcome::train_seconds, 1)});
  }
  return table;
}

Table tuned_table(std::span<const Cell> cells) {
  Table table = summary_table(cells);
  const auto add = [&](size_t row, std::string spread, std::initializer_list<std::string> costs) {
    table[row].insert(table[row].end() - 1, std::move(spread));
    table[row].insert(table[row].end(), costs);
  };
  add(0, "std dev", {"CPU seconds", "passes a step", "peak MiB"});
  for (size_t i = 0; i < cells.size(); ++i) {
    const auto& cell = cells[i];
    add(i + 1, digits_or_dash(cell.spread(&Outcome::test_accuracy), 4),
        {digits_or_dash(cell.mean(&Outcome::cpu_seconds), 1),
         fmt::to_string(passes_per_step(traits(cell.run.method), cell.run.population)),
         digits_or_dash(cell.mean(&Outcome::peak_mib), 1)});
  }
  return table;
}

Table diagnosis_table(std::span<const Cell> cells) {
  Table table{{"method", "lr", "width", "gain", "squared bias", "variance", "predicted", "cosine"}};
  for (const auto& cell : cells) {
    if (cell.run.method == Method::kBackprop) {
      continue;
    }
    table.push_back(
        {cell.label(), fmt::to_string(cell.run.learning_rate), width_or_dash(cell.run)});
    for (const auto field :
         {&DiagnosisPoint::gain, &DiagnosisPoint::squared_bias, &DiagnosisPoint::variance,
          &DiagnosisPoint::predicted_variance, &DiagnosisPoint::cosine}) {
      table.back().push_back(mean_diagnosis(cell, field));
    }
  }
  return table;
}

}  // namespace fwdgrad::apps
