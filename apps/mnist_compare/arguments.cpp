#include "apps/mnist_compare/arguments.h"

#include <array>
#include <limits>
#include <set>
#include <utility>

#include "apps/mnist_compare/experiments/sweep_folder.h"
#include "apps/support/flags.h"
#include "apps/support/ranks.h"
#include "apps/support/toml_text.h"
#include "apps/support/training/presets.h"

namespace fwdgrad::apps {
namespace {

constexpr uint64_t kMaxWidth = 100'000;
constexpr uint64_t kMaxDepth = 100;
constexpr uint64_t kMaxCount = 1'000'000;
constexpr uint64_t kMaxRuns = 100'000;
constexpr uint64_t kMaxSteps = 1'000'000'000'000;
constexpr double kMaxReal = 1e6;

/// A CNN's width counts channels, each of which costs as much as many hidden units.
constexpr int64_t kCnnWidth = 8;

struct Preset {
  std::string_view name;
  std::string_view summary;
  /// As in a settings file.
  std::string_view settings;
};

constexpr auto kPresets = std::to_array<Preset>({
    {.name = "paper", .summary = "all of the paper's Figure 2", .settings = R"(
        widths = [20, 50, 100, 200, 500, 1000]
        lrs = [0.01, 0.05, 0.1]
        repeats = 3)"},
    {.name = "best", .summary = "the best forward-only result on MNIST", .settings = R"(
        methods = ["fg-range+learned"]
        widths = [512]
        populations = [4]
        lrs = [0.004]
        epochs = 10
        optimizer = "adam"
        schedule = "cosine")"},
});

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

void add_preset_flag(CLI::App& app) {
  std::vector<std::string> names;
  std::string help;
  for (const auto& preset : kPresets) {
    names.emplace_back(preset.name);
    help += fmt::format("{}: {}. ", preset.name, preset.summary);
  }
  app.add_option("--preset", std::as_const(help += "Other settings win over it"))
      ->check(CLI::IsMember(names).description(""))
      ->type_name(fmt::format("{}", fmt::join(names, "|")));
}

void list_methods() {
  const auto table = method_table();
  fmt::print("{}", format_table(table, table.front().size()));
  throw CLI::Success();
}

void add_grid_flags(CLI::App& app, CompareArguments& arguments) {
  auto& grid = arguments.grid;
  app.option_defaults()->group("What to compare");
  add_list(app, "--methods", grid.methods, method_names(grid), one_of<Method>(),
           "Such as bp (backprop), fg (forward gradients) and es (evolution strategies)");
  app.add_flag_callback("--list-methods", list_methods, "Describe every method, and exit")
      ->configurable(false);
  app.add_option("--model", arguments.protocol.model, "A perceptron, a CNN, or a TorchScript file")
      ->check(not_empty())
      ->type_name("mlp|cnn|FILE")
      ->capture_default_str();
  add_number(app, "--depth", arguments.protocol.depth, whole_number(1, kMaxDepth), "Hidden layers");
  add_list(app, "--widths", grid.widths, grid.widths, whole_number(1, kMaxWidth),
           "Hidden widths; for the cnn, channels, and 8 by default");
  add_list(app, "--populations", grid.populations, grid.populations, whole_number(1, kMaxCount),
           "Directions per step, S");
  add_list(app, "--lrs", grid.learning_rates, grid.learning_rates, positive_number(kMaxReal),
           "Learning rates");
  app.add_flag("--tune", arguments.tune,
               "Give each method its best rate on a validation split, starting from --lrs");
  app.add_flag("--diagnose", arguments.diagnose,
               "Measure bias, variance and cosine against backprop, ten times in each run");
  add_number(app, "--diagnose-samples", arguments.diagnose_samples, whole_number(10, kMaxCount),
             "Estimates drawn each time");
  add_number(app, "--repeats", grid.repeats, whole_number(1, kMaxRuns), "Runs of each combination");
  add_preset_flag(app);
}

void add_protocol_flags(CLI::App& app, Protocol& protocol) {
  app.option_defaults()->group("How to train");
  add_number(app, "--epochs", protocol.epochs, whole_number(1, kMaxCount), "Passes over the data");
  add_number(app, "--batch-size", protocol.batch_size, whole_number(1, kMaxCount),
             "Examples per step");
  add_number(app, "--max-steps", protocol.max_steps, whole_number(0, kMaxSteps),
             "End each run after this many steps; 0 for no limit");
  add_number(app, "--sigma", protocol.sigma, positive_number(kMaxReal), "Perturbation size for es");
  add_choice(app, "--optimizer", protocol.optimizer, "What takes the step");
  add_choice(app, "--schedule", protocol.schedule, "Cosine lowers the rate to zero over the run");
  add_number(app, "--beta", protocol.beta, positive_number(1),
             "For momentum, the weight of the new gradient");
  add_number(app, "--guess-beta", protocol.guess_beta, number_from_zero(kMaxReal),
             "The step size of a guess; 0 to choose one for each run");
  add_number(app, "--rank", protocol.rank, whole_number(1, kMaxWidth), "Of low-rank noise");
  add_number(app, "--damping", protocol.damping, positive_number(kMaxReal),
             "For sofo, as a share of the largest curvature");
  add_choice(app, "--distribution", protocol.distribution, "Of the directions");
  add_number(app, "--seed", protocol.seed, whole_number(0, std::numeric_limits<uint64_t>::max()),
             "Decides weights, batches and directions");
}

void add_place_flags(CLI::App& app, CompareArguments& arguments) {
  app.option_defaults()->group("Where to run");
  add_choice(
      app, "--backend", arguments.protocol.backend,
      "The kernels for perceptrons (auto, fused), LibTorch's dual tensors and batching (torch), or "
      "fg drawn from its exact law by backprop, at any population (simulated)");
  add_hardware_flags(app, arguments.hardware);
  add_exchange_flag(app, arguments.exchange);
  app.add_option("--data", arguments.data,
                 "A folder of IDX or CSV files; default: the bundled MNIST")
      ->check(not_empty())
      ->type_name("DIR");
  app.add_option("--out", arguments.out, "For the results; default: a new folder in results/")
      ->check(not_empty())
      ->type_name("DIR");
  app.add_flag("--resume", arguments.resume,
               "Carry on the sweep in --out, or start it if it is new")
      ->needs("--out");
  add_number(app, "--checkpoint-seconds", arguments.checkpoint_seconds, number_from_zero(kMaxReal),
             "How often a run saves its state for --resume");
  app.add_flag("--save-models", arguments.save_models, "Keep the weights, for Python's torch.load");
  app.add_option("--data-checksum", arguments.data_checksum)->group("");
  app.add_option("--model-checksum", arguments.model_checksum)->group("");
}

/// Sets the flags that nothing else has.
void apply_preset(CLI::App& app, std::string_view name) {
  const auto text = std::ranges::find(kPresets, name, &Preset::name)->settings;
  for (const auto& [key, values] : parse_settings(text)) {
    if (auto* option = app.get_option("--" + key); option->empty()) {
      option->add_result(values);
      option->run_callback();
    }
  }
}

void check_grid(const Grid& grid) {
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

void check_guess_beta(const Grid& grid, double beta) {
  for (const auto method : grid.methods) {
    const auto& traits = apps::traits(method);
    const bool bounded =
        method == Method::kBootstrappedControl ||
        (traits.has_guess && (traits.true_gradient || traits.perturb != Perturb::kWeights));
    if (bounded && beta > 1) {
      throw CLI::ValidationError("--guess-beta", fmt::format("must be at most 1 for {}, but is {}",
                                                             name_of(method), beta));
    }
  }
}

}  // namespace

std::vector<std::string_view> method_names(const Grid& grid) {
  std::vector<std::string_view> names(grid.methods.size());
  std::ranges::transform(grid.methods, names.begin(), name_of<Method>);
  return names;
}

CompareArguments parse_arguments(CLI::App& app, int argc, const char* const* argv) {
  CompareArguments arguments;
  add_config_flag(app, kSweepFormatVersion);
  add_grid_flags(app, arguments);
  add_protocol_flags(app, arguments.protocol);
  add_place_flags(app, arguments);
  app.parse(argc, argv);
  if (app.count("--preset") > 0) {
    apply_preset(app, app["--preset"]->as<std::string>());
  }
  if (arguments.protocol.model_is_file()) {
    arguments.grid.widths = {0};
  } else if (arguments.protocol.model == kCnnModel && app.count("--widths") == 0) {
    arguments.grid.widths = {kCnnWidth};
  }
  if (arguments.protocol.backend == Backend::kSimulated && app.count("--methods") == 0) {
    std::erase(arguments.grid.methods, Method::kEvolutionStrategy);
  }
  if (arguments.diagnose && arguments.grid.methods == std::vector{Method::kBackprop}) {
    throw CLI::ValidationError("--diagnose", "needs a method to compare with bp");
  }
  check_grid(arguments.grid);
  check_guess_beta(arguments.grid, arguments.protocol.guess_beta);
  return arguments;
}

}  // namespace fwdgrad::apps
