#include "mnist_compare/arguments.h"

#include <filesystem>
#include <limits>
#include <set>

#include "common/flags.h"
#include "fwdgrad/experiments/sweep_folder.h"
#include "fwdgrad/version.h"

namespace fwdgrad::apps {
namespace {

using detail::name_of;

constexpr uint64_t kMaxWidth = 100'000;
constexpr uint64_t kMaxCount = 1'000'000;
constexpr uint64_t kMaxRuns = 100'000;
constexpr uint64_t kMaxSteps = 1'000'000'000'000;
constexpr double kMaxReal = 1e6;

std::vector<std::string_view> method_names(const detail::Grid& grid) {
  std::vector<std::string_view> names(grid.methods.size());
  std::ranges::transform(grid.methods, names.begin(), name_of<detail::Method>);
  return names;
}

template <typename Value, typename Shown>
void add_list(CLI::App& app, const char* flag, std::vector<Value>& values, const Shown& shown,
              const CLI::Validator& rule, const char* help) {
  const auto assign = [&values](const std::vector<Value>& given) { values = given; };
  app.add_option_function<std::vector<Value>>(flag, assign, help)
      ->delimiter(',')
      ->transform(CLI::Validator(rule).description(""))
      ->type_name("LIST")
      ->default_str(fmt::format("{}", fmt::join(shown, ",")));
}

void add_grid_flags(CLI::App& app, detail::Grid& grid) {
  app.option_defaults()->group("What to compare");
  add_list(app, "--methods", grid.methods, method_names(grid), one_of<detail::Method>(),
           "bp (backprop), fg (forward gradients), es (antithetic evolution strategies); "
           "fg with a control variate: fg+bootstrap, fg+diag, fg+bias, fg+diag+bias, fg+dense; "
           "with the true gradient as an oracle: fg+sg, sg, bfg");
  add_list(app, "--widths", grid.widths, grid.widths, whole_number(1, kMaxWidth), "Hidden widths");
  add_list(app, "--populations", grid.populations, grid.populations, whole_number(1, kMaxCount),
           "Directions per step, S");
  add_list(app, "--lrs", grid.learning_rates, grid.learning_rates, positive_number(kMaxReal),
           "Learning rates");
  add_number(app, "--repeats", grid.repeats, whole_number(1, kMaxRuns), "Runs of each combination");
  app.add_option("--preset", "All of the paper's Figure 2. Other settings win over it")
      ->check(CLI::IsMember({"paper"}).description(""))
      ->type_name("paper");
}

void add_protocol_flags(CLI::App& app, detail::Protocol& protocol) {
  app.option_defaults()->group("How to train");
  add_number(app, "--epochs", protocol.epochs, whole_number(1, kMaxCount), "Passes over the data");
  add_number(app, "--batch-size", protocol.batch_size, whole_number(1, kMaxCount),
             "Examples per step");
  add_number(app, "--max-steps", protocol.max_steps, whole_number(0, kMaxSteps),
             "End each run after this many steps; 0 for no limit");
  add_number(app, "--sigma", protocol.sigma, positive_number(kMaxReal), "Perturbation size for es");
  add_choice(app, "--optimizer", protocol.optimizer, "What takes the step");
  add_number(app, "--beta", protocol.beta, positive_number(1),
             "For momentum, the weight of the new gradient");
  add_number(app, "--guess-beta", protocol.guess_beta, number_from_zero(kMaxReal),
             "The step size of a guess; 0 to choose one for each run");
  add_choice(app, "--distribution", protocol.distribution, "Of the directions");
  add_number(app, "--seed", protocol.seed, whole_number(0, std::numeric_limits<uint64_t>::max()),
             "Decides weights, batches and directions");
}

void add_place_flags(CLI::App& app, CompareArguments& arguments) {
  app.option_defaults()->group("Where to run");
  add_choice(app, "--backend", arguments.protocol.backend,
             "The tuned path (auto, fused), or LibTorch's dual tensors and batching (torch)");
  add_hardware_flags(app, arguments.hardware);
  app.add_option("--data", arguments.data, "A folder with MNIST's four files; default: bundled")
      ->check(not_empty())
      ->type_name("DIR");
  app.add_option("--out", arguments.out, "For the results; default: a new folder in results/")
      ->check(not_empty())
      ->type_name("DIR");
}

void apply_paper_preset(const CLI::App& app, detail::Grid& grid) {
  const auto paper = detail::Grid::paper();
  const auto fill = [&](const char* flag, auto field) {
    if (app.count(flag) == 0) {
      grid.*field = paper.*field;
    }
  };
  fill("--methods", &detail::Grid::methods);
  fill("--widths", &detail::Grid::widths);
  fill("--populations", &detail::Grid::populations);
  fill("--lrs", &detail::Grid::learning_rates);
  fill("--repeats", &detail::Grid::repeats);
}

void check_grid(const detail::Grid& grid) {
  auto runs = static_cast<double>(grid.repeats);
  const auto check = [&](const char* flag, const auto& values) {
    if (values.empty() || std::set(values.begin(), values.end()).size() < values.size()) {
      throw CLI::ValidationError(flag, fmt::format("must list one or more values, each once, but "
                                                   "is {}",
                                                   values));
    }
    runs *= static_cast<double>(values.size());
  };
  check("--methods", method_names(grid));
  check("--widths", grid.widths);
  check("--populations", grid.populations);
  check("--lrs", grid.learning_rates);
  if (runs > kMaxRuns) {
    throw CLI::ValidationError(
        fmt::format("the grid has {} combinations, but the limit is {}", runs, kMaxRuns));
  }
}

void check_guess_beta(const detail::Grid& grid, double beta) {
  for (const auto method : grid.methods) {
    const auto& traits = detail::traits(method);
    const bool averages = method == detail::Method::kBootstrappedControl ||
                          (traits.has_guess && traits.true_gradient);
    if (averages && beta > 1) {
      throw CLI::ValidationError("--guess-beta", fmt::format("must be at most 1 for {}, but is {}",
                                                             name_of(method), beta));
    }
  }
}

}  // namespace

CompareArguments parse_arguments(CLI::App& app, int argc, char** argv) {
  CompareArguments arguments;
  add_config_flag(app, detail::kSweepFormatVersion);
  add_grid_flags(app, arguments.grid);
  add_protocol_flags(app, arguments.protocol);
  add_place_flags(app, arguments);
  app.parse(argc, argv);
  if (app.count("--preset") > 0) {
    apply_paper_preset(app, arguments.grid);
  }
  check_grid(arguments.grid);
  check_guess_beta(arguments.grid, arguments.protocol.guess_beta);
  return arguments;
}

std::string settings_text(const CompareArguments& arguments) {
  const auto& [grid, protocol, hardware, data, out] = arguments;
  std::string text = fmt::format(
      "# Written by fwdgrad {}. To run it again: mnist_compare --config settings.toml\n", kVersion);
  const auto add = [&](const char* key, const auto& value) {
    text += fmt::format("{} = {}\n", key, value);
  };
  const auto add_text = [&](const char* key, std::string_view value) {
    add(key, fmt::format("{:?}", value));
  };
  add("format-version", detail::kSweepFormatVersion);
  add("methods", method_names(grid));
  add("widths", grid.widths);
  add("populations", grid.populations);
  add("lrs", grid.learning_rates);
  add("repeats", grid.repeats);
  add("epochs", protocol.epochs);
  add("batch-size", protocol.batch_size);
  add("max-steps", protocol.max_steps);
  add("sigma", protocol.sigma);
  add_text("optimizer", name_of(protocol.optimizer));
  add("beta", protocol.beta);
  add("guess-beta", protocol.guess_beta);
  add_text("distribution", name_of(protocol.distribution));
  add("seed", protocol.seed);
  add_text("backend", name_of(protocol.backend));
  add_text("device", hardware.device);
  add("threads", hardware.threads);
  if (!data.empty()) {
    add_text("data", std::filesystem::absolute(data).string());
  }
  return text;
}

}  // namespace fwdgrad::apps
