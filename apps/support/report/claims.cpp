#include "apps/support/report/claims.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "apps/support/report/table.h"

namespace fwdgrad::apps {

void Claims::near(std::string statement, double expected, double tolerance, double measured) {
  const int decimals = tolerance > 0 ? 1 + static_cast<int>(std::ceil(-std::log10(tolerance))) : 0;
  const auto centre = fmt::format("{:.12g}", expected);
  add(std::move(statement), tolerance > 0 ? fmt::format("{} +- {:g}", centre, tolerance) : centre,
      fmt::format("{:.{}f}", measured, std::max(decimals, 0)),
      std::abs(measured - expected) <= tolerance);
}

void Claims::at_most(std::string statement, double limit, double measured) {
  add(std::move(statement), fmt::format("at most {:g}", limit), fmt::format("{:.3g}", measured),
      measured <= limit);
}

void Claims::at_least(std::string statement, double limit, double measured) {
  add(std::move(statement), fmt::format("at least {:g}", limit), fmt::format("{:.3g}", measured),
      measured >= limit);
}

void Claims::between(std::string statement, double low, double high, double measured) {
  add(std::move(statement), fmt::format("{:.3g} to {:.3g}", low, high),
      fmt::format("{:.3g}", measured), measured >= low && measured <= high);
}

void Claims::that(std::string statement, bool holds) {
  add(std::move(statement), "true", holds ? "true" : "false", holds);
}

void Claims::add(std::string statement, std::string expected, std::string measured, bool holds) {
  claims_.push_back({.number = number_,
                     .statement = std::move(statement),
                     .expected = std::move(expected),
                     .measured = std::move(measured),
                     .holds = holds});
}

std::string format_claims(std::span<const Claim> claims, Basis basis) {
  const bool published = basis == Basis::kPublished;
  Table table{{"", "claim", published ? "expected" : "reference", "measured", "holds"}};
  std::vector<Claim> sorted(claims.begin(), claims.end());
  // Shorter numbers first, so that 4.10 follows 4.9.
  std::ranges::stable_sort(
      sorted, {}, [](const Claim& claim) { return std::pair(claim.number.size(), claim.number); });
  for (const auto& claim : sorted) {
    table.push_back({claim.number, claim.statement, claim.expected, claim.measured,
                     claim.holds ? "yes" : "NO"});
  }
  return fmt::format(
      "{}{} of {} claims hold.\n{}", format_table(table, /*left_columns=*/2),
      std::ranges::count_if(claims, &Claim::holds), claims.size(),
      published
          ? ""
          : "The reference values are fwdgrad's own earlier measurements, not published ones.\n");
}

void require_all_hold(std::span<const Claim> claims) {
  std::set<std::string> failed;
  for (const auto& claim : claims) {
    if (!claim.holds) {
      failed.insert(claim.number);
    }
  }
  if (!failed.empty()) {
    throw std::runtime_error(fmt::format("these claims do not hold: {}", fmt::join(failed, ", ")));
  }
}

}  // namespace fwdgrad::apps
