// What joint_descent sphere prints and writes.
#pragma once

#include <filesystem>
#include <string>

#include "apps/joint_descent/experiments/sphere.h"
#include "apps/support/report/claims.h"

namespace fwdgrad::apps {

/// The median iterations of each cell that ran, beside the reference's.
std::string format_sphere_tables(const SphereResults& results);

/// Those that the cells which ran can decide.
Claims sphere_claims(const SphereResults& results);

/// Writes results.csv, curves.csv, and the plots `convergence` and `scaling`.
void save_sphere_results(const SphereResults& results, const std::filesystem::path& folder);

}  // namespace fwdgrad::apps
