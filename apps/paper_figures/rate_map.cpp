#include "apps/paper_figures/rate_map.h"

#include <algorithm>

#include "fwdgrad/theory/search.h"

namespace fwdgrad::apps {
namespace {

constexpr int kGridPoints = 100;

Series dashes(Point from, Point to) {
  return {.style = {.mark = Mark::kDashes}, .points = {from, to}};
}

}  // namespace

RateMap::RateMap(theory::Method method, int64_t dimension, Range alphas, Range betas)
    : dimension_(dimension), alphas_(alphas), betas_(betas) {
  const double variance = theory::variance_constant({.dimension = dimension});
  plain_ = theory::Spherical({.variance = variance}).best().value_or(theory::Optimum{});
  const auto alpha_grid = detail::geometric_grid(alphas.low, alphas.high, kGridPoints);
  for (const double beta : detail::geometric_grid(betas.low, betas.high, kGridPoints)) {
    const theory::Spherical model({.method = method, .variance = variance, .beta = beta});
    auto& row = entries_.emplace_back();
    for (const double alpha : alpha_grid) {
      row.push_back({.alpha = alpha, .beta = beta, .rho = model.rate(alpha)});
    }
    best_by_beta_.push_back(std::ranges::min(row, {}, &Entry::rho));
  }
}

RateMap::Entry RateMap::best() const { return std::ranges::min(best_by_beta_, {}, &Entry::rho); }

Panel RateMap::against_alpha(std::string title, Range rho) const {
  Panel result = panel(std::move(title), rho, /*alpha_across=*/true);
  result.series.push_back(dashes({.x = plain_.learning_rate, .y = rho.low},
                                 {.x = plain_.learning_rate, .y = rho.high}));
  return result;
}

Panel RateMap::against_beta(std::string title, Range rho) const {
  return panel(std::move(title), rho, /*alpha_across=*/false);
}

Panel RateMap::panel(std::string title, Range rho, bool alpha_across) const {
  const Axis alpha{.label = "learning rate α", .range = alphas_, .logarithmic = true};
  const Axis beta{.label = "β", .range = betas_, .logarithmic = true};
  Panel result{.title = std::move(title),
               .x = alpha_across ? alpha : beta,
               .y = {.label = "rate ρ (lower is faster)", .range = rho}};
  result.colour = alpha_across ? beta : Axis{.label = "α", .range = alphas_, .logarithmic = true};
  for (size_t curve = 0; curve < kGridPoints; ++curve) {
    auto& series = result.series.emplace_back();
    for (size_t i = 0; i < kGridPoints; ++i) {
      const Entry entry = alpha_across ? entries_[curve][i] : entries_[i][curve];
      series.style.shade = alpha_across ? entry.beta : entry.alpha;
      series.points.push_back({.x = alpha_across ? entry.alpha : entry.beta, .y = entry.rho});
    }
  }
  result.series.push_back(dashes({.x = result.x.range.low, .y = plain_.rate},
                                 {.x = result.x.range.high, .y = plain_.rate}));
  return result;
}

void RateMap::record(FigureResult& result, size_t number, const std::string& method) const {
  for (const auto& row : entries_) {
    for (const auto entry : row) {
      result.data.push_back({.panel = number,
                             .method = method,
                             .dimension = dimension_,
                             .learning_rate = entry.alpha,
                             .beta = entry.beta,
                             .quantity = "rho",
                             .value = entry.rho});
    }
  }
}

void RateMap::claim_best(Claims& claims, Entry expected) const {
  claims.near("lowest rho on the grid", expected.rho, 1e-10, best().rho);
  claims.near("its learning rate", expected.alpha, 1e-7, best().alpha);
  claims.near("its beta", expected.beta, 1e-7, best().beta);
  claims.that("no point beats plain FG's best rho", best().rho > plain_.rate);
}

}  // namespace fwdgrad::apps
