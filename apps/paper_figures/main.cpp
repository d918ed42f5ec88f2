// Reproduces the paper's figures on quadratics, and checks their claims.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "apps/paper_figures/simulator.h"
#include "apps/paper_figures/trials.h"
#include "apps/support/app.h"
#include "apps/support/claims_folder.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "apps/support/progress.h"
#include "apps/support/report/table.h"
#include "apps/support/toml_text.h"

namespace fwdgrad::apps {
namespace {

struct FiguresArguments {
  std::set<int> figures{1, 3, 4, 5, 6, 7};
  bool search_betas = false;
  uint64_t seed = 0;
  int64_t trials = 1;
  Hardware hardware{.device = "cpu"};
  std::string out;
};

struct Job {
  std::string name;
  Reproduce reproduce;
};

FiguresArguments parse_figures_arguments(CLI::App& app, int argc, char** argv) {
  FiguresArguments arguments;
  add_config_flag(app, kPaperFormatVersion);
  const auto not_two = [](const std::string& text) {
    return text == "2" ? "Figure 2 comes from mnist_compare --preset paper" : "";
  };
  app.add_option("--figures", arguments.figures, "Which to reproduce")
      ->delimiter(',')
      ->transform(whole_number(1, 7))
      ->check(not_two)
      ->type_name("LIST")
      ->default_str("1,3,4,5,6,7");
  app.add_flag("--search-betas", arguments.search_betas,
               "Also search for each learned control variate's beta, as Figure 4 relies on");
  add_number(app, "--seed", arguments.seed, whole_number(0, std::numeric_limits<uint64_t>::max()),
             "Decides all directions");
  add_number(app, "--trials", arguments.trials, whole_number(1, 2000),
             "Check the claims on this many independent reproductions, and count the failures");
  add_hardware_flags(app, arguments.hardware);
  app.add_option("--out", arguments.out, "For the results; default: a new folder in results/")
      ->check(not_empty())
      ->type_name("DIR");
  app.parse(argc, argv);
  return arguments;
}

std::vector<Job> jobs_for(const FiguresArguments& arguments) {
  const std::map<int, Reproduce> figures{{1, figure1}, {3, figure3}, {4, figure4},
                                         {5, figure5}, {6, figure6}, {7, figure7}};
  std::vector<Job> jobs;
  for (const int number : arguments.figures) {
    jobs.push_back({.name = fmt::format("figure{}", number), .reproduce = figures.at(number)});
  }
  if (arguments.search_betas) {
    jobs.push_back({.name = "beta_search", .reproduce = beta_search});
  }
  return jobs;
}

void start_folder(const std::filesystem::path& folder, const std::vector<Job>& jobs,
                  const FiguresArguments& arguments) {
  std::vector<std::string> names;
  std::vector<std::string> tables;
  for (const auto& job : jobs) {
    names.push_back(job.name);
    tables.push_back(job.name + ".csv");
  }
  start_claims_folder(folder, {.command = "paper_figures",
                               .format_version = kPaperFormatVersion,
                               .settings = toml_line("figures", arguments.figures) +
                                           toml_line("search-betas", arguments.search_betas) +
                                           toml_line("seed", arguments.seed) +
                                           toml_line("trials", arguments.trials) +
                                           toml_line("device", arguments.hardware.device) +
                                           toml_line("threads", arguments.hardware.threads),
                               .tables = tables,
                               .plots = names});
}

/// Roughly what a step costs, in elements of a tensor. It only weighs the time left.
double simulation_step_cost(const Simulation& simulation) {
  const int64_t passes = simulation.method == Method::kDenseControl ? 10 : 1;
  return static_cast<double>(10'000 + (passes * std::ssize(simulation.learning_rates) *
                                       simulation.runs() * simulation.dimension));
}

double total_work(const std::vector<Job>& jobs, int64_t trials) {
  double work = 0;
  for (const auto& job : jobs) {
    for (auto simulation : simulations_of(job.reproduce)) {
      simulation.repeats *= trials;
      work += simulation_step_cost(simulation) * static_cast<double>(simulation.steps);
    }
  }
  return work;
}

/// Each trial's claims, in the same order.
std::string format_failures(const std::vector<std::vector<Claim>>& trials) {
  Table table{{"", "claim", "expected", "trials that fail", "for instance"}};
  for (size_t i = 0; i < trials.front().size(); ++i) {
    const auto fails = [i](const auto& claims) { return !claims[i].holds; };
    if (const auto failed = std::ranges::find_if(trials, fails); failed != trials.end()) {
      const Claim& claim = (*failed)[i];
      table.push_back({claim.number, claim.statement, claim.expected,
                       fmt::to_string(std::ranges::count_if(trials, fails)), claim.measured});
    }
  }
  const auto all_hold = [](const auto& claims) {
    return std::ranges::all_of(claims, &Claim::holds);
  };
  return fmt::format("\n{}All claims hold in {} of {} trials. The files show the first.\n",
                     table.size() > 1 ? format_table(table, /*left_columns=*/2) : "",
                     std::ranges::count_if(trials, all_hold), trials.size());
}

void reproduce_all(FiguresArguments arguments) {
  const auto device = arguments.hardware.acquire();
  const auto jobs = jobs_for(arguments);
  const auto folder = output_folder(arguments.out, "figures");
  start_folder(folder, jobs, arguments);

  Progress progress(total_work(jobs, arguments.trials));
  const auto simulate = [&](const Simulation& simulation) {
    return run_simulation(simulation, arguments.seed, device,
                          [&] { progress.advance(simulation_step_cost(simulation)); });
  };
  std::vector<std::vector<Claim>> trials(arguments.trials);
  for (const auto& job : jobs) {
    progress.describe(job.name);
    run_trials(job.reproduce, simulate, arguments.trials,
               [&](int64_t trial, const FigureResult& result) {
                 std::ranges::copy(result.claims.all(), std::back_inserter(trials[trial]));
                 if (trial == 0) {
                   result.save(folder, job.name);
                 }
               });
    progress.clear();
    spdlog::info("wrote {}", (folder / job.name).string());
  }

  report_claims(folder, "", trials.front(), Basis::kPublished,
                trials.size() > 1 ? format_failures(trials) : "");
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "paper_figures", "Reproduces the paper's figures on quadratics, and checks their claims.",
      [&](CLI::App& app) { apps::reproduce_all(apps::parse_figures_arguments(app, argc, argv)); });
}
