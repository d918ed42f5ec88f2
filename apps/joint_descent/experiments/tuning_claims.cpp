#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "apps/joint_descent/experiments/median.h"
#include "apps/joint_descent/experiments/tuning_report.h"
#include "apps/support/report/table.h"

namespace fwdgrad::apps {
namespace {

using TuningRuns = std::vector<TuningOutcome>;

/// Accuracies are in percent.
struct TuningReference {
  double least_accuracy;
  /// For each `TuningMethod` but the last.
  std::array<double, 4> accuracy;
  double loss;
  double loss_tolerance;
  double early_rate;
  double late_rate;
};

/// For each `TuningDataSet` but the last.
constexpr std::array kTuningReferences{TuningReference{.least_accuracy = 95.5,
                                                       .accuracy = {96.65, 92.3, 96.7, 96.9},
                                                       .loss = 0.11,
                                                       .loss_tolerance = 0.015,
                                                       .early_rate = 0.31,
                                                       .late_rate = 0.15},
                                       TuningReference{.least_accuracy = 83.5,
                                                       .accuracy = {85.25, 80.6, 85.3, 85.7},
                                                       .loss = 0.41,
                                                       .loss_tolerance = 0.02,
                                                       .early_rate = 0.15,
                                                       .late_rate = 0.06}};
constexpr std::array kAccuracyTolerances{0.6, 1.5, 0.6, 1.5};
constexpr int64_t kRunsForMedians = 5;
/// With FG on MNIST, ten runs with the app's own constants reached 85.7% or more, and ten with the
/// constants for backprop 74.6% or less.
constexpr double kLeastForwardAccuracy = 82;

double percent_right(const TuningOutcome& outcome) { return 100 * outcome.test_accuracy; }

/// The geometric mean of the rate between two shares of the budget.
double mean_rate(const TuningOutcome& outcome, double from, double to) {
  double sum = 0;
  int count = 0;
  for (const auto& point : outcome.trace) {
    if (point.cost > from * outcome.cost && point.cost <= to * outcome.cost) {
      sum += std::log(point.rate);
      ++count;
    }
  }
  return std::exp(sum / count);
}

double early_rate(const TuningOutcome& outcome) { return mean_rate(outcome, 0.1, 0.3); }
double late_rate(const TuningOutcome& outcome) { return mean_rate(outcome, 0.9, 1); }

TuningRuns runs_of(std::span<const TuningOutcome> outcomes, TuningMethod method) {
  TuningRuns runs;
  std::ranges::copy_if(outcomes, std::back_inserter(runs),
                       [&](const auto& outcome) { return outcome.method == method; });
  return runs;
}

void claim_medians(Claims& claims, const TuningReference& reference,
                   std::span<const TuningOutcome> outcomes) {
  claims.number("0");
  for (const auto& runs : group_repeats(outcomes)) {
    const auto method = static_cast<size_t>(runs.front().method);
    claims.near(runs.front().label() + ": median accuracy, %", reference.accuracy.at(method),
                kAccuracyTolerances.at(method), median_over(runs, percent_right));
  }
  const auto jd = runs_of(outcomes, TuningMethod::kJd);
  claims.number("1");
  claims.near("jd: median test loss", reference.loss, reference.loss_tolerance,
              median_over(jd, &TuningOutcome::test_loss));
  claims.number("3");
  claims.between("jd: median rate over 10% to 30% of the budget", reference.early_rate / 1.6,
                 reference.early_rate * 1.6, median_over(jd, early_rate));
  claims.between("jd: median rate over the last 10%", reference.late_rate / 1.6,
                 reference.late_rate * 1.6, median_over(jd, late_rate));
  claims.at_most("jd: the rate falls; median of the second over the first", 1,
                 median_over(jd, [](const auto& run) { return late_rate(run) / early_rate(run); }));
}

void claim_leads(Claims& claims, std::span<const TuningOutcome> outcomes, bool on_medians) {
  const auto lead_over = [&](TuningMethod method) {
    return median_over(runs_of(outcomes, TuningMethod::kJd), percent_right) -
           median_over(runs_of(outcomes, method), percent_right);
  };
  claims.number("2");
  // The full margin, and the ties, are claims about medians.
  claims.at_least("jd beats the grid, in points", on_medians ? 3 : 2,
                  lead_over(TuningMethod::kGrid));
  if (on_medians) {
    claims.between("jd only ties the race, in points", -1, 1, lead_over(TuningMethod::kRace));
    claims.at_most("jd does not beat the rate known in advance, in points", 1,
                   lead_over(TuningMethod::kFixed));
  }
}

bool has_reference(const TuningProtocol& protocol, TuningDataSet data_set) {
  const TuningProtocol standard;
  return data_set != TuningDataSet::kOther && !protocol.forward_only() &&
         protocol.budget == standard.budget && protocol.bias == standard.bias &&
         protocol.back_off == standard.back_off;
}

/// It holds for any bias and back-off, so that a choice of those that ruins the run fails.
bool has_forward_reference(const TuningProtocol& protocol, TuningDataSet data_set) {
  const TuningProtocol standard;
  return data_set == TuningDataSet::kMnist && protocol.forward_only() &&
         protocol.budget == standard.budget && protocol.population == standard.population;
}

bool stays_in_bounds(const TuningOutcome& run) {
  constexpr optim::LookAheadOptions kTuner;
  return std::ranges::all_of(run.trace, [&](const TuningPoint& point) {
    return point.rate >= kTuner.min_learning_rate && point.rate <= kTuner.max_learning_rate &&
           point.elu >= kLeastElu && point.elu <= kGreatestElu;
  });
}

}  // namespace

std::string format_tuning_table(std::span<const TuningOutcome> outcomes) {
  Table table{{"median", "test accuracy, %", "range", "test loss", "validation loss", "last rate",
               "ELU", "cost"}};
  for (const auto& runs : group_repeats(outcomes)) {
    const auto [worst, best] = std::ranges::minmax_element(runs, {}, percent_right);
    table.push_back({runs.front().label(), fmt::format("{:.2f}", median_over(runs, percent_right)),
                     fmt::format("{:.2f} to {:.2f}", percent_right(*worst), percent_right(*best)),
                     fmt::format("{:.3f}", median_over(runs, &TuningOutcome::test_loss)),
                     fmt::format("{:.3f}", median_over(runs, &TuningOutcome::validation_loss)),
                     fmt::format("{:.3g}", median_over(runs, &TuningOutcome::last_rate)),
                     fmt::format("{:.2f}", median_over(runs, &TuningOutcome::elu)),
                     fmt::format("{:.0f}", median_over(runs, &TuningOutcome::cost))});
  }
  return format_table(table) + '\n';
}

Claims tuning_claims(const TuningProtocol& protocol, TuningDataSet data_set,
                     std::span<const TuningOutcome> outcomes) {
  Claims claims;
  const auto jd = runs_of(outcomes, TuningMethod::kJd);
  claims.number("4");
  claims.that("jd: the hyperparameters stay within their bounds",
              std::ranges::all_of(jd, stays_in_bounds));
  const auto claim_worst_run = [&](double least_accuracy) {
    claims.number("1");
    claims.at_least("jd: the accuracy of its worst run, %", least_accuracy,
                    percent_right(*std::ranges::min_element(jd, {}, percent_right)));
  };
  if (has_forward_reference(protocol, data_set)) {
    claim_worst_run(kLeastForwardAccuracy);
  }
  if (!has_reference(protocol, data_set)) {
    return claims;
  }

  const auto& reference = kTuningReferences.at(static_cast<size_t>(data_set));
  claim_worst_run(reference.least_accuracy);
  const bool on_medians = protocol.repeats >= kRunsForMedians;
  if (on_medians) {
    claim_medians(claims, reference, outcomes);
  }
  if (!protocol.jd_only) {
    claim_leads(claims, outcomes, on_medians);
  }
  return claims;
}

std::string unchecked_claims_note(const TuningProtocol& protocol, TuningDataSet data_set) {
  if (protocol.forward_only()) {
    return has_forward_reference(protocol, data_set)
               ? ""
               : "FG's accuracy has a reference value only on MNIST, with the default budget and "
                 "population.\n";
  }
  if (!has_reference(protocol, data_set)) {
    return "The other claims are for backprop on MNIST or Fashion-MNIST, with the default budget, "
           "bias and back-off.\n";
  }
  return protocol.repeats < kRunsForMedians
             ? fmt::format("The claims about medians need --repeats {}.\n", kRunsForMedians)
             : "";
}

}  // namespace fwdgrad::apps
