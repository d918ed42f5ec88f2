#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "apps/joint_descent/experiments/sphere_report.h"
#include "apps/support/report/table.h"

namespace fwdgrad::apps {
namespace {

constexpr std::array kJointMethods{SphereMethod::kJd, SphereMethod::kAjdSafe,
                                   SphereMethod::kAjdTight};

/// Within 15%, or for short runs, which vary far more, a factor of 2.
bool matches_reference(const SphereResults& results, const SphereEntry& entry) {
  const double ratio = results.median(entry.cell) / entry.expected;
  return entry.expected < 150 ? std::abs(std::log2(ratio)) <= 1 : std::abs(ratio - 1) <= 0.15;
}

SphereRows rows_that_ran(const SphereResults& results, SphereRows rows) {
  std::erase_if(rows, [&](const auto& row) { return !results.cells.contains(row.front().cell); });
  return rows;
}

std::string row_name(const SphereCell& cell, bool with_condition) {
  return with_condition ? fmt::format("{}, kappa = {}", label_of(cell.method), cell.condition)
                        : std::string(label_of(cell.method));
}

std::string format_rows(const SphereResults& results, const SphereRows& rows, Table table,
                        bool with_condition) {
  for (const auto& row : rows_that_ran(results, rows)) {
    std::vector line{row_name(row.front().cell, with_condition)};
    for (const auto& entry : row) {
      line.push_back(fmt::format("{}{} ({})", matches_reference(results, entry) ? "" : "NO ",
                                 results.median(entry.cell), entry.expected));
    }
    line.resize(table.front().size());
    table.push_back(line);
  }
  return table.size() > 1 ? format_table(table) + '\n' : "";
}

void claim_rows(Claims& claims, const SphereResults& results, const SphereRows& rows,
                bool by_tuned_size) {
  for (const auto& row : rows_that_ran(results, rows)) {
    const auto matches = [&](const auto& entry) { return matches_reference(results, entry); };
    claims.near(fmt::format("{}: medians in tolerance{}", row_name(row.front().cell, by_tuned_size),
                            by_tuned_size ? "" : ", second table"),
                static_cast<double>(row.size()), 0,
                static_cast<double>(std::ranges::count_if(row, matches)));
  }
}

void claim_share(Claims& claims, const std::string& statement, double expected, double share,
                 double measured) {
  claims.add(statement, fmt::format("{:g} +- {:g}%", expected, 100 * share),
             fmt::format("{:.{}f}", measured, expected < 100 ? 2 : 0),
             std::abs((measured / expected) - 1) <= share);
}

void claim_scaling(Claims& claims, const SphereResults& results) {
  for (const auto method : kJointMethods) {
    const bool accelerated = method != SphereMethod::kJd;
    const auto growth = [&](SphereCell cell, SphereCell from = {}) {
      cell.method = from.method = method;
      return results.median(cell) / results.median(from);
    };
    const auto label = std::string(label_of(method));
    claims.number("1");
    claims.between(label + ": growth from kappa = 100 to 1000", accelerated ? 2.8 : 8,
                   accelerated ? 3.8 : 12, growth({.condition = 1000}));
    claims.number("2");
    claims.between(label + ": growth from n_y = 10 to 50", accelerated ? 3.2 : 5,
                   accelerated ? 4.8 : 7.5, growth({.tuned = 50}));
    if (!accelerated) {
      claims.between("JD: growth from n_y = 1 to 5, where x limits it", 0.8, 1.4,
                     growth({.tuned = 5}, {.tuned = 1}));
    }
    claims.number("3");
    claims.at_most(label + ": growth from n_x = 10 to 1000", 1,
                   growth({.trained = 1000}, {.trained = 10}));
  }
  const auto gld = [&](int64_t trained) {
    return results.median({.method = SphereMethod::kGldSearch, .trained = trained});
  };
  claim_share(claims, "GLD-Search: growth from n = 20 to 110", 5.5, 0.2, gld(100) / gld(10));
}

/// JD against the other methods on the same problems.
void claim_rivals(Claims& claims, const SphereResults& results) {
  double most_values = 0;
  double least_at_50 = HUGE_VAL;
  bool safe_as_claimed = true;
  for (const auto& [cell, runs] : results.cells) {
    auto jd = cell;
    jd.method = SphereMethod::kJd;
    if (cell.method == SphereMethod::kGldSearch) {
      most_values = std::max(most_values, results.median(jd, &SphereRun::values) /
                                              results.median(cell, &SphereRun::values));
      if (cell.tuned == 50) {
        least_at_50 = std::min(least_at_50, results.median(jd) / results.median(cell));
      }
    } else if (cell.method == SphereMethod::kAjdSafe) {
      safe_as_claimed &= (results.median(cell) < results.median(jd)) == (cell.condition == 1000);
    }
  }
  claims.number("4");
  claims.at_most("JD's values of f over GLD-Search's, in any cell", 1, most_values);
  claims.at_least("JD's iterations over GLD-Search's, at n_y = 50", 1, least_at_50);
  claims.that("safe AJD takes fewer iterations than JD only at kappa = 1000", safe_as_claimed);
}

void claim_monotone(Claims& claims, const SphereResults& results) {
  claims.number("5");
  claims.that("GLD and JD never increase f",
              std::ranges::all_of(results.cells, [](const auto& item) {
                return item.first.method > SphereMethod::kJd ||
                       std::ranges::all_of(item.second, &SphereRun::monotone);
              }));
}

void claim_costs(Claims& claims, const SphereResults& results) {
  const SphereCell jd{};
  claims.number("4");
  claim_share(claims, "JD's values of f an iteration", 10.75, 0.03,
              results.median(jd, &SphereRun::values) / results.median(jd));
  claim_share(claims, "JD's values of f over tight AJD's", 22, 0.2,
              results.median(jd, &SphereRun::values) /
                  results.median({.method = SphereMethod::kAjdTight}, &SphereRun::values));

  const auto claim_count = [&](const SphereEntry& entry, const char* setting) {
    const auto name =
        fmt::format("{}{}, n_y = {}", label_of(entry.cell.method), setting, entry.cell.tuned);
    claim_share(claims, name + ": iterations", entry.expected, 0.15, results.median(entry.cell));
    return name;
  };
  claim_count(slow_gld_fast(), "");
  claims.number("9");
  for (const auto& entry : ajd_at_best_probability()) {
    const auto name = claim_count(entry, ", p = 1 / (n_y + 3)");
    claim_share(claims, name + ": gradients", 73, 0.25,
                results.median(entry.cell, &SphereRun::gradients));
  }
  for (const auto& entry : jd_at_greatest_probability()) {
    claim_count(entry, ", p = n_y / (n_y + 1)");
  }

  claims.number("10");
  for (const auto& entry : coupled_spheres()) {
    auto apart = entry.cell;
    apart.coupled = false;
    claims.between(
        fmt::format("{}, n_y = {}: coupled over uncoupled", label_of(apart.method), apart.tuned),
        0.8, 1.2, results.median(entry.cell) / results.median(apart));
  }
}

void claim_theory(Claims& claims, const SphereChecks& checks) {
  claims.number("5");
  claims.that("GLD takes the same steps on ln f", checks.ignores_transform);
  claims.number("6");
  claims.at_most("the mean of g from the gradient, relatively", 0.03, checks.estimate_bias);
  claim_share(claims, "the mean of |g|^2", 378.75, 0.03, checks.estimate_square);
  claims.number("7");
  claims.at_most("AJD safe: mean potential over its bound", 1.05, checks.safe_potential);
  claims.at_most("AJD tight: mean potential over its bound", 1.05, checks.tight_potential);
  claims.at_least("share of runs that diverge at half the tight rho", 0.5, checks.diverged_at_half);
  claims.number("8");
  for (const auto& [smoothing, level] : checks.floors) {
    claim_share(claims, fmt::format("AJD tight: floor over eta^2 at eta = {:g}", smoothing), 1350,
                0.3, level);
  }
}

}  // namespace

std::string format_sphere_tables(const SphereResults& results) {
  return "Median iterations, and the reference's. The tolerance is 15%, or a factor of 2 below 150."
         "\n\n" +
         format_rows(results, rows_by_tuned_size(),
                     {{"n_x = 30", "n_y = 1", "2", "5", "10", "20", "50"}}, true) +
         format_rows(
             results, rows_by_problem(),
             {{"n_y = 10", "kappa = 10", "kappa = 1000", "n_x = 10", "n_x = 100", "n_x = 1000"}},
             false);
}

Claims sphere_claims(const SphereResults& results) {
  Claims claims;
  claims.number("0");
  claims.that("every run reaches the target",
              std::ranges::all_of(results.cells, [](const auto& item) {
                return std::ranges::all_of(item.second, &SphereRun::converged);
              }));
  claim_rows(claims, results, rows_by_tuned_size(), true);
  claim_rows(claims, results, rows_by_problem(), false);
  claim_rivals(claims, results);
  claim_monotone(claims, results);
  if (results.checks) {
    claim_scaling(claims, results);
    claim_costs(claims, results);
    claim_theory(claims, *results.checks);
  }
  return claims;
}

}  // namespace fwdgrad::apps
