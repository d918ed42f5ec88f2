// GLD, JD and AJD on f = sum(lambda z^2) / 2, with z = (x, y). Within each of x and y, lambda is
// evenly spaced from 1 to the condition number. Every run goes from f = 1/2 to f = 5e-7.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "apps/support/report/figure.h"

namespace fwdgrad::apps {

inline constexpr double kSphereTarget = 5e-7;
inline constexpr std::array<int64_t, 6> kSphereTunedSizes{1, 2, 5, 10, 20, 50};

enum class SphereMethod : uint8_t { kGldSearch, kGldFast, kJd, kAjdSafe, kAjdTight };

/// For tables and plots, and for files.
std::string_view label_of(SphereMethod method);
std::string_view key_of(SphereMethod method);

/// A method on a problem.
struct SphereCell {
  SphereMethod method = SphereMethod::kJd;
  double condition = 100;
  /// The sizes of x and y.
  int64_t trained = 30;
  int64_t tuned = 10;
  double train_probability = 0.5;
  /// Whether a reflection mixes x with y.
  bool coupled = false;

  auto operator<=>(const SphereCell&) const = default;
};

struct SphereEntry {
  SphereCell cell{};
  /// The reference's median iterations.
  double expected = 0;
  int64_t runs = 21;

  /// Roughly, in microseconds.
  [[nodiscard]] double work() const;
};

/// Rows of cells that differ in the columns' one setting.
using SphereRows = std::vector<std::vector<SphereEntry>>;

/// The reference's two tables: against the size of y, and against the condition and the size of x.
SphereRows rows_by_tuned_size();
SphereRows rows_by_problem();

/// The cells that only a claim uses: GLD-Fast at a condition of 100, AJD at its best p, JD at the
/// greatest p that the paper allows, and the coupled problems.
SphereEntry slow_gld_fast();
std::vector<SphereEntry> ajd_at_best_probability();
std::vector<SphereEntry> jd_at_greatest_probability();
std::vector<SphereEntry> coupled_spheres();

/// All of the above, or only those with a condition of 1.
std::vector<SphereEntry> sphere_plan(bool ill_conditioned);

struct SphereRun {
  int64_t iterations = 0;
  int64_t values = 0;
  int64_t gradients = 0;
  bool converged = false;
  bool monotone = true;
  /// f against the iteration, at ever longer intervals.
  std::vector<Point> curve{};
};

/// Measurements of the theory, all at the default cell's problem.
struct SphereChecks {
  /// Whether GLD takes the same steps on f and on ln f.
  bool ignores_transform = false;
  /// For AJD's estimate g at the start: |mean g - gradient| / |gradient|, and the mean of |g|^2.
  double estimate_bias = 0;
  double estimate_square = 0;
  /// The most that AJD's mean potential reaches, over its bound.
  double safe_potential = 0;
  double tight_potential = 0;
  /// The share of runs at half the tight constant that diverge.
  double diverged_at_half = 0;
  /// From the smoothing to the mean of f over its square, once tight AJD has stalled.
  std::map<double, double> floors{};
};

struct SphereResults {
  std::map<SphereCell, std::vector<SphereRun>> cells{};
  /// Set if the whole plan ran.
  std::optional<SphereChecks> checks{};

  /// The median over a cell's runs.
  [[nodiscard]] double median(const SphereCell& cell,
                              int64_t SphereRun::* count = &SphereRun::iterations) const;
};

/// These two run the library's optimisers, and need LibTorch. A run gives up after 10 times the
/// expected iterations, or 1000 if that is more.
std::vector<SphereRun> descend_spheres(const SphereEntry& entry, uint64_t seed);
SphereChecks check_sphere_theory(uint64_t seed);

/// That of `check_sphere_theory`, in the units of `SphereEntry::work`.
inline constexpr double kSphereChecksWork = 4e6;

}  // namespace fwdgrad::apps
