#include <spdlog/spdlog.h>

#include <array>

#include "apps/joint_descent/commands.h"
#include "apps/joint_descent/experiments/tuning.h"
#include "apps/joint_descent/experiments/tuning_report.h"
#include "apps/support/app.h"
#include "apps/support/claims_folder.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "apps/support/progress.h"
#include "apps/support/toml_text.h"

namespace fwdgrad::apps {
namespace {

constexpr auto kForward = optim::LookAheadBoldness::of(/*estimates=*/true);

struct TuningArguments {
  TuningProtocol protocol;
  Hardware hardware{.device = "cpu"};
  std::string data;
  std::string out;
};

TuningArguments parse_tuning_arguments(CLI::App& app, int argc, char** argv) {
  static constexpr std::array<std::string_view, 2> kGradients{"bp", "fg"};
  constexpr optim::LookAheadOptions kTuner;
  TuningArguments arguments;
  auto& protocol = arguments.protocol;
  app.add_option("--lr", protocol.starts, "The rate that JD starts from, or several")
      ->delimiter(',')
      ->check(positive_number(kTuner.max_learning_rate))
      ->type_name("LIST")
      ->default_str("0.0001");
  add_choice(app, "--gradient", protocol.gradient, kGradients, "Backprop, or forward gradients");
  add_number(app, "--population", protocol.population, whole_number(1, 100'000),
             "The directions in a forward gradient");
  add_number(app, "--budget", protocol.budget, whole_number(800, 1'000'000),
             "The cost of each method, in training steps");
  add_number(
      app, "--bias", protocol.bias, number_from_zero(10),
      fmt::format("How much JD favours a higher rate, at the start; for fg, {}", kForward.bias)
          .c_str());
  add_number(
      app, "--back-off", protocol.back_off, positive_number(10),
      fmt::format("Multiplies JD's rate after its warm-up; for fg, {}", kForward.back_off).c_str());
  app.add_flag("--jd-only", protocol.jd_only, "Leave out the grid, the race and the fixed rates");
  add_number(app, "--repeats", protocol.repeats, whole_number(1, 1000),
             "Runs of each method; the claims about medians need 5");
  app.add_option("--data", arguments.data,
                 "A folder of IDX or CSV files; default: the bundled MNIST")
      ->check(not_empty())
      ->type_name("DIR");
  add_hardware_flags(app, arguments.hardware);
  add_joint_flags(app, protocol.seed, arguments.out);
  app.parse(argc, argv);
  if (*protocol.starts.begin() < kTuner.min_learning_rate) {
    throw CLI::ValidationError(fmt::format("--lr: must be from {} to {}, but is {}",
                                           kTuner.min_learning_rate, kTuner.max_learning_rate,
                                           *protocol.starts.begin()));
  }
  if (protocol.forward_only() && app.count("--bias") == 0) {
    protocol.bias = kForward.bias;
  }
  if (protocol.forward_only() && app.count("--back-off") == 0) {
    protocol.back_off = kForward.back_off;
  }
  warn_of_unused(app, {{.flag = "--population",
                        .applies = protocol.forward_only(),
                        .reason = "without --gradient fg",
                        .changed = protocol.population != TuningProtocol{}.population}});
  return arguments;
}

std::string tuning_settings(const TuningArguments& arguments) {
  const auto& [protocol, hardware, data, out] = arguments;
  return toml_line("lr", protocol.starts) +
         toml_line("gradient", protocol.forward_only() ? "fg" : "bp") +
         toml_line("population", protocol.population) + toml_line("budget", protocol.budget) +
         toml_line("bias", protocol.bias) + toml_line("back-off", protocol.back_off) +
         toml_line("jd-only", protocol.jd_only) + toml_line("repeats", protocol.repeats) +
         toml_line("seed", protocol.seed) + toml_line("device", hardware.device) +
         toml_line("threads", hardware.threads) +
         (data.empty() ? "" : toml_line("data", std::filesystem::absolute(data).string()));
}

}  // namespace

void run_mnist(CLI::App& app, int argc, char** argv) {
  auto arguments = parse_tuning_arguments(app, argc, argv);
  const auto& protocol = arguments.protocol;
  const TuningStudy study(
      protocol, arguments.data.empty() ? bundled_mnist() : std::filesystem::path(arguments.data),
      arguments.hardware.acquire());
  const auto folder = output_folder(arguments.out, "tuning");
  start_claims_folder(folder, {.command = "joint_descent mnist",
                               .format_version = kJointFormatVersion,
                               .settings = tuning_settings(arguments),
                               .tables = {"results.csv", "curves.csv"},
                               .plots = {"tuning"}});

  TuningFiles files(folder);
  std::vector<TuningOutcome> outcomes;
  Progress progress(study.work());
  const TuningObserver observer{.on_work = [&](double work) { progress.advance(work); },
                                .on_outcome =
                                    [&](const TuningOutcome& outcome) {
                                      files.add(outcome);
                                      outcomes.push_back(outcome);
                                      progress.clear();
                                      spdlog::info("{}: test accuracy {:.4f}", outcome.label(),
                                                   outcome.test_accuracy);
                                    }};
  for (int64_t repeat = 0; repeat < protocol.repeats; ++repeat) {
    progress.describe(fmt::format("repeat {} of {}", repeat + 1, protocol.repeats));
    study.run(repeat, observer);
  }

  plot_tuning(protocol, outcomes, folder);
  progress.clear();
  spdlog::info("wrote {}", folder.string());
  const auto data_set = study.data_set();
  report_claims(folder, format_tuning_table(outcomes),
                tuning_claims(protocol, data_set, outcomes).all(), Basis::kReference,
                unchecked_claims_note(protocol, data_set));
}

}  // namespace fwdgrad::apps
