#include "apps/joint_descent/experiments/sphere.h"

#include <algorithm>
#include <iterator>

#include "apps/joint_descent/experiments/median.h"

namespace fwdgrad::apps {

std::string_view label_of(SphereMethod method) {
  constexpr std::array kLabels{"GLD-Search", "GLD-Fast", "JD", "AJD safe", "AJD tight"};
  return kLabels.at(static_cast<size_t>(method));
}

std::string_view key_of(SphereMethod method) {
  constexpr std::array kKeys{"gld-search", "gld-fast", "jd", "ajd-safe", "ajd-tight"};
  return kKeys.at(static_cast<size_t>(method));
}

double SphereEntry::work() const {
  constexpr std::array kValuesPerIteration{21.0, 12.0, 16.0, 4.0, 4.0};
  const double per_value = 0.25 + (0.002 * static_cast<double>(cell.trained + cell.tuned));
  return expected * static_cast<double>(runs) * per_value *
         kValuesPerIteration.at(static_cast<size_t>(cell.method));
}

SphereRows rows_by_tuned_size() {
  using enum SphereMethod;
  SphereRows rows;
  const auto add = [&](double condition, SphereMethod method, std::array<double, 6> expected) {
    auto& row = rows.emplace_back();
    for (size_t i = 0; i < expected.size(); ++i) {
      row.push_back(
          {.cell = {.method = method, .condition = condition, .tuned = kSphereTunedSizes.at(i)},
           .expected = expected.at(i)});
    }
  };
  add(1, kGldSearch, {402, 404, 454, 515, 644, 1040});
  add(1, kGldFast, {602, 625, 684, 798, 1010, 1660});
  add(1, kJd, {10, 26, 92, 216, 467, 1240});
  add(1, kAjdSafe, {271, 329, 510, 804, 1380, 3220});
  add(1, kAjdTight, {36, 56, 130, 261, 529, 1380});
  add(100, kGldSearch, {7220, 7640, 8680, 9550, 12400, 19000});
  add(100, kJd, {1040, 1020, 1140, 3510, 8280, 21600});
  add(100, kAjdSafe, {2930, 3510, 5200, 7860, 13400, 29200});
  add(100, kAjdTight, {438, 601, 1020, 1730, 3070, 6980});
  return rows;
}

SphereRows rows_by_problem() {
  using enum SphereMethod;
  constexpr std::array kProblems{SphereCell{.condition = 10}, SphereCell{.condition = 1000},
                                 SphereCell{.trained = 10}, SphereCell{.trained = 100},
                                 SphereCell{.trained = 1000}};
  SphereRows rows;
  const auto add = [&](SphereMethod method, const std::vector<double>& expected) {
    auto& row = rows.emplace_back();
    for (size_t i = 0; i < expected.size(); ++i) {
      row.push_back({.cell = kProblems.at(i), .expected = expected[i]});
      row.back().cell.method = method;
    }
  };
  add(kGldSearch, {1160, 99000, 4670, 25600});
  rows[0][1].runs = 3;
  add(kJd, {467, 35200, 3850, 3180, 2570});
  add(kAjdSafe, {2270, 26000, 8420, 7420, 6150});
  add(kAjdTight, {503, 5690, 1780, 1620, 1270});
  return rows;
}

// The longest runs vary the least, so fewer of them serve.

SphereEntry slow_gld_fast() {
  return {.cell = {.method = SphereMethod::kGldFast}, .expected = 218'000, .runs = 3};
}

std::vector<SphereEntry> ajd_at_best_probability() {
  using enum SphereMethod;
  return {{.cell = {.method = kAjdTight, .train_probability = 1.0 / 13}, .expected = 919},
          {.cell = {.method = kAjdTight, .tuned = 50, .train_probability = 1.0 / 53},
           .expected = 3760}};
}

std::vector<SphereEntry> jd_at_greatest_probability() {
  return {{.cell = {.train_probability = 10.0 / 11}, .expected = 18'400},
          {.cell = {.tuned = 50, .train_probability = 50.0 / 51}, .expected = 536'000, .runs = 5}};
}

std::vector<SphereEntry> coupled_spheres() {
  std::vector<SphereEntry> entries;
  for (const auto& row : rows_by_tuned_size()) {
    for (auto entry : row) {
      // GLD's moves have no favoured direction, so a reflection cannot change its counts.
      if (entry.cell.condition > 1 && entry.cell.method != SphereMethod::kGldSearch &&
          (entry.cell.tuned == 2 || entry.cell.tuned == 10 || entry.cell.tuned == 50)) {
        entry.cell.coupled = true;
        entries.push_back(entry);
      }
    }
  }
  return entries;
}

std::vector<SphereEntry> sphere_plan(bool ill_conditioned) {
  auto rows = rows_by_tuned_size();
  std::ranges::copy(rows_by_problem(), std::back_inserter(rows));
  rows.insert(rows.end(), {{slow_gld_fast()},
                           ajd_at_best_probability(),
                           jd_at_greatest_probability(),
                           coupled_spheres()});
  std::vector<SphereEntry> plan;
  for (const auto& row : rows) {
    std::ranges::copy_if(row, std::back_inserter(plan), [&](const SphereEntry& entry) {
      return ill_conditioned || entry.cell.condition == 1;
    });
  }
  // The short runs of JD and AJD vary so much that a median of 21 would often miss by chance.
  for (auto& entry : plan) {
    if (entry.cell.method >= SphereMethod::kJd && entry.expected < 1200) {
      entry.runs = 101;
    }
  }
  return plan;
}

double SphereResults::median(const SphereCell& cell, int64_t SphereRun::* count) const {
  return median_over(cells.at(cell), count);
}

}  // namespace fwdgrad::apps
