#include "apps/mnist_compare/unused_flags.h"

#include <algorithm>

#include "apps/support/flags.h"

namespace fwdgrad::apps {

void warn_of_unused_flags(const CLI::App& app, const CompareArguments& arguments, int64_t ranks) {
  const CompareArguments usual;
  const auto& protocol = arguments.protocol;
  const auto changed = [&](auto field) { return protocol.*field != usual.protocol.*field; };
  const auto any_method = [&](auto has) {
    return std::ranges::any_of(arguments.grid.methods, has, traits);
  };
  const auto perturbs = [](const MethodTraits& each) { return each.slopes == Slopes::kAntithetic; };
  const auto estimates = [](const MethodTraits& each) { return each.name != "bp"; };
  warn_of_unused(app,
                 {{.flag = "--widths",
                   .applies = !protocol.model_is_file(),
                   .reason = "on a model from a file",
                   .changed = app.count("--widths") > 0},
                  {.flag = "--depth",
                   .applies = !protocol.model_is_file(),
                   .reason = "on a model from a file",
                   .changed = changed(&Protocol::depth)},
                  {.flag = "--populations",
                   .applies = any_method(&MethodTraits::has_population),
                   .reason = "without a method that draws directions",
                   .changed = arguments.grid.populations != usual.grid.populations},
                  {.flag = "--distribution",
                   .applies = any_method(&MethodTraits::takes_distribution),
                   .reason = "without a method that draws directions and leaves the choice open",
                   .changed = changed(&Protocol::distribution)},
                  {.flag = "--sigma",
                   .applies = any_method(perturbs),
                   .reason = "without an es method",
                   .changed = changed(&Protocol::sigma)},
                  {.flag = "--guess-beta",
                   .applies = any_method(&MethodTraits::has_guess),
                   .reason = "without a method that has a guess",
                   .changed = changed(&Protocol::guess_beta)},
                  {.flag = "--rank",
                   .applies = any_method(&MethodTraits::low_rank),
                   .reason = "without a low-rank method",
                   .changed = changed(&Protocol::rank)},
                  {.flag = "--damping",
                   .applies = any_method(&MethodTraits::damped),
                   .reason = "without the method sofo",
                   .changed = changed(&Protocol::damping)},
                  {.flag = "--backend",
                   .applies = any_method(estimates),
                   .reason = "on bp",
                   .changed = changed(&Protocol::backend)},
                  {.flag = "--beta",
                   .applies = protocol.optimizer == OptimizerKind::kMomentum,
                   .reason = "without --optimizer momentum",
                   .changed = changed(&Protocol::beta)},
                  {.flag = "--diagnose-samples",
                   .applies = arguments.diagnose,
                   .reason = "without --diagnose",
                   .changed = arguments.diagnose_samples != usual.diagnose_samples},
                  {.flag = "--exchange",
                   .applies = ranks > 1,
                   .reason = "in a single process",
                   .changed = arguments.exchange != usual.exchange}});
}

}  // namespace fwdgrad::apps
