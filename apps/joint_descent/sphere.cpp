#include <spdlog/spdlog.h>

#include <numeric>

#include "apps/joint_descent/commands.h"
#include "apps/joint_descent/experiments/sphere_report.h"
#include "apps/support/app.h"
#include "apps/support/claims_folder.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "apps/support/progress.h"
#include "apps/support/toml_text.h"

namespace fwdgrad::apps {

void run_sphere(CLI::App& app, int argc, char** argv) {
  uint64_t seed = 0;
  std::string out;
  Hardware hardware{.device = "cpu"};
  bool quick = false;
  add_joint_flags(app, seed, out);
  app.add_flag("--sphere-only", quick, "Leave out the ill-conditioned Sphere, and take seconds");
  add_number(app, "--threads", hardware.threads, whole_number(0, 1024),
             "CPU threads; 0 for one per core");
  app.parse(argc, argv);

  hardware.acquire();
  const auto folder = output_folder(out, "sphere");
  start_claims_folder(folder,
                      {.command = "joint_descent sphere",
                       .format_version = kJointFormatVersion,
                       .settings = toml_line("seed", seed) + toml_line("sphere-only", quick) +
                                   toml_line("threads", hardware.threads),
                       .tables = {"results.csv", "curves.csv"},
                       .plots = {"convergence", "scaling"}});

  const auto plan = sphere_plan(/*ill_conditioned=*/!quick);
  const double checks_work = quick ? 0 : kSphereChecksWork;
  Progress progress(std::transform_reduce(plan.begin(), plan.end(), checks_work, std::plus{},
                                          std::mem_fn(&SphereEntry::work)));
  SphereResults results;
  for (const auto& entry : plan) {
    progress.describe(std::string(label_of(entry.cell.method)));
    results.cells[entry.cell] = descend_spheres(entry, seed);
    progress.advance(entry.work());
  }
  if (!quick) {
    progress.describe("the theory's checks");
    results.checks = check_sphere_theory(seed);
  }
  progress.clear();

  save_sphere_results(results, folder);
  spdlog::info("wrote {}", folder.string());
  report_claims(folder, format_sphere_tables(results), sphere_claims(results).all(),
                Basis::kReference);
}

}  // namespace fwdgrad::apps
