// Runs the experiments of Joint Descent, and checks them against reference values.
#include <array>
#include <limits>
#include <string_view>

#include "apps/joint_descent/commands.h"
#include "apps/support/app.h"
#include "apps/support/flags.h"

namespace fwdgrad::apps {
namespace {

struct Command {
  const char* name;
  const char* description;
  void (*run)(CLI::App&, int, char**);
};

constexpr std::array kCommands{
    Command{.name = "sphere",
            .description = "Count the iterations of GLD, JD and AJD on quadratics",
            .run = run_sphere},
    Command{.name = "mnist",
            .description = "Tune a learning rate while training, beside a grid and a race",
            .run = run_mnist}};

/// CLI11 reads `--config` for a whole program only, so each command is parsed as one.
void dispatch(CLI::App& app, int argc, char** argv) {
  for (const auto& command : kCommands) {
    if (argc > 1 && std::string_view(argv[1]) == command.name) {
      app.name(app.get_name() + ' ' + command.name)->description(command.description);
      command.run(app, argc - 1, argv + 1);
      return;
    }
  }
  for (const auto& command : kCommands) {
    app.add_subcommand(command.name, command.description);
  }
  app.allow_extras()->parse(argc, argv);
  throw CLI::ValidationError("the first word must be the experiment: sphere or mnist");
}

}  // namespace

void add_joint_flags(CLI::App& app, uint64_t& seed, std::string& out) {
  add_config_flag(app, kJointFormatVersion);
  add_number(app, "--seed", seed, whole_number(0, std::numeric_limits<uint64_t>::max()),
             "Decides every random draw");
  app.add_option("--out", out, "For the results; default: a new folder in results/")
      ->check(not_empty())
      ->type_name("DIR");
}

}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  namespace apps = fwdgrad::apps;
  return apps::run_app(
      "joint_descent",
      "Trains weights and tunes hyperparameters in one run, and compares with reference values.",
      [&](CLI::App& app) { apps::dispatch(app, argc, argv); });
}
