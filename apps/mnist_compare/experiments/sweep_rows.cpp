#include "apps/mnist_compare/experiments/sweep_rows.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace fwdgrad::apps {
namespace {

const std::string& field_of(const CsvRow& row, std::string_view column) {
  const auto found = row.find(column);
  if (found == row.end()) {
    throw std::runtime_error(fmt::format("there is no column {}", column));
  }
  return found->second;
}

[[noreturn]] void refuse_field(const CsvRow& row, std::string_view column) {
  throw std::runtime_error(fmt::format("{} cannot be {:?}", column, field_of(row, column)));
}

template <typename Number>
Number number_in(const CsvRow& row, std::string_view column) {
  const auto& text = field_of(row, column);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) {
    refuse_field(row, column);
  }
  return value;
}

template <typename Enum>
Enum choice_in(const CsvRow& row, std::string_view column) {
  const auto words = names(Enum{});
  const auto found = std::ranges::find(words, field_of(row, column));
  if (found == words.end()) {
    refuse_field(row, column);
  }
  return static_cast<Enum>(found - words.begin());
}

// A measure that is not known is NaN, and its field is empty.
double measure_in(const CsvRow& row, std::string_view column) {
  return field_of(row, column).empty() ? std::nan("") : number_in<double>(row, column);
}

std::string measure_text(double value) {
  return std::isnan(value) ? "" : fmt::format("{:.6g}", value);
}

std::string seconds_text(double seconds) { return fmt::format("{:.4f}", seconds); }

std::string passes_text(const Run& run, int64_t steps) {
  return fmt::to_string(steps * passes_per_step(traits(run.method), run.population));
}

/// What results and trials share.
CsvRow ending_row(const Outcome& outcome, CsvRow more) {
  more.insert({{"backend", std::string(name_of(outcome.backend))},
               {"status", outcome.diverged ? "diverged" : "ok"},
               {"steps", fmt::to_string(outcome.steps)},
               {"train_loss", measure_text(outcome.train_loss)},
               {"train_seconds", seconds_text(outcome.train_seconds)}});
  return more;
}

void read_ending(const CsvRow& row, Outcome& outcome) {
  outcome.backend = choice_in<Backend>(row, "backend");
  outcome.diverged = field_of(row, "status") == "diverged";
  if (!outcome.diverged && field_of(row, "status") != "ok") {
    refuse_field(row, "status");
  }
  outcome.steps = number_in<int64_t>(row, "steps");
  outcome.train_loss = measure_in(row, "train_loss");
  outcome.train_seconds = number_in<double>(row, "train_seconds");
}

/// Sorts points by step, and returns whether no step is there twice.
template <typename Point>
bool sort_by_step(std::vector<Point>& points) {
  std::ranges::sort(points, {}, &Point::step);
  return std::ranges::adjacent_find(points, {}, &Point::step) == points.end();
}

/// Whether sorted points come at even intervals, and at the last of the `steps`.
template <typename Point>
bool cover_run(const std::vector<Point>& points, int64_t steps) {
  int64_t previous = 0;
  for (const auto& point : points) {
    if (point.step - previous != std::min(points.front().step, steps - previous)) {
      return false;
    }
    previous = point.step;
  }
  return previous == steps;
}

}  // namespace

CsvRow run_row(const Run& run) {
  return {{"method", std::string(name_of(run.method))},
          {"population", fmt::to_string(run.population)},
          {"width", fmt::to_string(run.width)},
          {"lr", fmt::to_string(run.learning_rate)},
          {"repeat", fmt::to_string(run.repeat)}};
}

Run run_of(const CsvRow& row) {
  return {.method = choice_in<Method>(row, "method"),
          .population = number_in<int64_t>(row, "population"),
          .width = number_in<int64_t>(row, "width"),
          .learning_rate = number_in<double>(row, "lr"),
          .repeat = number_in<int64_t>(row, "repeat")};
}

constexpr Sheet kResultsSheet{
    .file = "results.csv",
    .columns =
        "backend,status,steps,train_loss,test_accuracy,train_seconds,true_gradient,guess_beta",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      const bool true_gradient =
          traits(outcome.run.method).true_gradient || outcome.backend == Backend::kSimulated;
      return {ending_row(outcome, {{"test_accuracy", measure_text(outcome.test_accuracy)},
                                   {"true_gradient", true_gradient ? "yes" : "no"},
                                   {"guess_beta", measure_text(outcome.guess_beta)}})};
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      read_ending(row, outcome);
      outcome.test_accuracy = measure_in(row, "test_accuracy");
      outcome.guess_beta = measure_in(row, "guess_beta");
    }};

// A trial's test set is the validation set.
constexpr Sheet kTrialsSheet{
    .file = "trials.csv",
    .columns = "backend,status,steps,train_loss,validation_loss,validation_accuracy,train_seconds",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      return {ending_row(outcome, {{"validation_loss", measure_text(outcome.test_loss)},
                                   {"validation_accuracy", measure_text(outcome.test_accuracy)}})};
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      read_ending(row, outcome);
      outcome.test_loss = measure_in(row, "validation_loss");
      outcome.test_accuracy = measure_in(row, "validation_accuracy");
    }};

constexpr Sheet kCurvesSheet{
    .file = "curves.csv",
    .columns = "step,batch_loss",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      std::vector<CsvRow> rows;
      for (const auto& point : outcome.curve) {
        rows.push_back({{"step", fmt::to_string(point.step)},
                        {"batch_loss", fmt::format("{:.6g}", point.batch_loss)}});
      }
      return rows;
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      outcome.curve.push_back({.step = number_in<int64_t>(row, "step"),
                               .batch_loss = number_in<double>(row, "batch_loss")});
    },
    .put_in_order = [](Outcome& outcome) -> bool {
      return sort_by_step(outcome.curve) && cover_run(outcome.curve, outcome.steps);
    }};

constexpr Sheet kCostsSheet{
    .file = "costs.csv",
    .columns = "forward_passes,cpu_seconds,peak_mib",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      return {CsvRow{{"forward_passes", passes_text(outcome.run, outcome.steps)},
                     {"cpu_seconds", seconds_text(outcome.cpu_seconds)},
                     {"peak_mib", measure_text(std::round(10 * outcome.peak_mib) / 10)}}};
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      outcome.cpu_seconds = number_in<double>(row, "cpu_seconds");
      outcome.peak_mib = measure_in(row, "peak_mib");
    }};

constexpr Sheet kAccuracySheet{
    .file = "accuracy.csv",
    .columns = "step,train_seconds,forward_passes,test_accuracy",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      std::vector<CsvRow> rows;
      for (const auto& point : outcome.accuracies) {
        rows.push_back({{"step", fmt::to_string(point.step)},
                        {"train_seconds", seconds_text(point.seconds)},
                        {"forward_passes", passes_text(outcome.run, point.step)},
                        {"test_accuracy", measure_text(point.accuracy)}});
      }
      return rows;
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      outcome.accuracies.push_back({.step = number_in<int64_t>(row, "step"),
                                    .seconds = number_in<double>(row, "train_seconds"),
                                    .accuracy = number_in<double>(row, "test_accuracy")});
    },
    .put_in_order = [](Outcome& outcome) -> bool {
      return sort_by_step(outcome.accuracies) &&
             (outcome.diverged || cover_run(outcome.accuracies, outcome.steps));
    }};

constexpr Sheet kDiagnosisSheet{
    .file = "diagnosis.csv",
    .columns =
        "step,gradient_norm,gain,gain_error,squared_bias,squared_bias_error,variance,"
        "variance_error,predicted_variance,cosine,cosine_error",
    .write = [](const Outcome& outcome) -> std::vector<CsvRow> {
      std::vector<CsvRow> rows;
      for (const auto& point : outcome.diagnoses) {
        auto& row = rows.emplace_back(CsvRow{{"step", fmt::to_string(point.step)}});
        for (const auto& [column, field] : kDiagnosisFields) {
          row[column] = measure_text(point.*field);
        }
      }
      return rows;
    },
    .read = [](const CsvRow& row, Outcome& outcome) -> void {
      DiagnosisPoint point{.step = number_in<int64_t>(row, "step")};
      for (const auto& [column, field] : kDiagnosisFields) {
        point.*field = measure_in(row, column);
      }
      outcome.diagnoses.push_back(point);
    },
    // A diagnosis is left out where the gradient is zero, so a gap proves nothing.
    .put_in_order = [](Outcome& outcome) -> bool { return sort_by_step(outcome.diagnoses); }};

}  // namespace fwdgrad::apps
