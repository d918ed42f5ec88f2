#include "apps/mnist_compare/sweep.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <map>

#include "apps/mnist_compare/crew.h"
#include "apps/mnist_compare/experiments/feasible.h"
#include "apps/mnist_compare/experiments/rate_search.h"
#include "apps/mnist_compare/interruption.h"
#include "apps/support/memory.h"
#include "apps/support/progress.h"
#include "apps/support/ranks.h"

namespace fwdgrad::apps {
namespace {

/// What a search usually adds to `--lrs`. It only weighs the time left.
constexpr double kUsualExtraTrials = 3;

/// Roughly what a step costs, in hidden units of one member. It only weighs the time left.
double step_cost(const Run& run) {
  // A guess rules out the reduced draw.
  const int64_t members = run.population * (traits(run.method).has_guess ? 8 : 1);
  const int64_t width = run.width > 0 ? run.width : 1000;
  return static_cast<double>((width * (members + 20)) + (run.population > 0 ? 4000 : 2000));
}

double run_cost(const Experiment& experiment, const Run& run) {
  return step_cost(run) *
         static_cast<double>(experiment.protocol.steps(experiment.data.train.size()));
}

class Sweep {
 public:
  Sweep(const CompareArguments& arguments, SweepFolder& folder, Communicator& ranks)
      : arguments_(arguments), folder_(folder), crew_(ranks) {}

  void run(const Experiment& experiment, const std::optional<Experiment>& validation) {
    auto grid = arguments_.grid;
    if (validation) {
      grid.learning_rates = {0};
    }
    auto runs = grid.runs();
    for (const auto& run : runs) {
      progress_.add(run_cost(experiment, run));
    }
    if (validation) {
      tune(*validation, runs);
    }
    folder_.results().require_from(runs, experiment.protocol.steps(experiment.data.train.size()));
    // Finished runs leave the total first, or the time left would count them.
    std::vector<size_t> left;
    for (size_t i = 0; i < runs.size(); ++i) {
      if (folder_.results().find(runs[i]) == nullptr) {
        left.push_back(i);
      } else {
        progress_.skip(run_cost(experiment, runs[i]));
      }
    }
    if (left.size() < runs.size()) {
      spdlog::info("{} of {} runs are already done", runs.size() - left.size(), runs.size());
    }
    for (const size_t i : left) {
      const auto outcome = train(experiment, runs[i], /*is_trial=*/false);
      record(folder_.results(), outcome);
      log_outcome(outcome, fmt::format("{}/{}", i + 1, runs.size()), "accuracy");
    }
    remove_file(folder_.checkpoint());
    crew_.dismiss();
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] std::string describe_setting(const Run& run) const {
    const auto label = run.series_label(arguments_.protocol.backend);
    return run.width > 0 ? fmt::format("{}, width {}", label, run.width) : label;
  }

  [[nodiscard]] std::string describe(const Run& run) const {
    return fmt::format("{}, lr {}", describe_setting(run), run.learning_rate);
  }

  void log_outcome(const Outcome& outcome, std::string_view place,
                   std::string_view accuracy) const {
    const auto result = outcome.diverged ? fmt::format("diverged at step {}", outcome.steps)
                                         : fmt::format("loss {:.3f}, {} {:.4f}", outcome.train_loss,
                                                       accuracy, outcome.test_accuracy);
    spdlog::info("[{}] {}: {} ({:.1f} s)", place, describe(outcome.run), result,
                 outcome.train_seconds);
    if (outcome.sigma_too_small) {
      spdlog::warn(
          "most of that run's first differences rounded to zero in float32; raise --sigma");
    }
  }

  /// Gives each of `runs` the best rate for its method, population and width.
  void tune(const Experiment& validation, std::vector<Run>& runs) {
    const auto expected_cost = [&](const Run& run) {
      const auto start = static_cast<double>(arguments_.grid.learning_rates.size());
      return (start + kUsualExtraTrials) * run_cost(validation, run);
    };
    for (const auto& run : runs) {
      progress_.add(run.repeat == 0 ? expected_cost(run) : 0);
    }
    std::map<Run, double> rates;
    for (auto& run : runs) {
      auto first = run;
      first.repeat = 0;
      if (!rates.contains(first)) {
        progress_.skip(expected_cost(first));
        rates[first] = best_rate(validation, first);
      }
      run.learning_rate = rates[first];
    }
  }

  double best_rate(const Experiment& validation, Run run) {
    bool all_diverged = true;
    const auto best = search_rate(arguments_.grid.learning_rates, [&](double rate) {
      run.learning_rate = rate;
      const auto& outcome = trial(validation, run);
      all_diverged &= outcome.diverged;
      const Scores scores{.loss = outcome.test_loss, .accuracy = outcome.test_accuracy};
      return outcome.diverged ? std::nullopt : std::optional(scores);
    });
    if (all_diverged) {
      spdlog::warn("{}: every rate diverged, down to {}, where the search ends",
                   describe_setting(run), best.rate);
    } else if (!best.bracketed) {
      spdlog::warn(
          "{}: the best rate, {}, is still at the edge where the search ends. Start it "
          "there with --lrs",
          describe_setting(run), best.rate);
    } else {
      spdlog::info("{}: the best rate is {}", describe_setting(run), best.rate);
    }
    return best.rate;
  }

  const Outcome& trial(const Experiment& validation, const Run& run) {
    if (const auto* known = folder_.trials().find(run)) {
      return *known;
    }
    progress_.add(run_cost(validation, run));
    const auto outcome = train(validation, run, /*is_trial=*/true);
    const auto& recorded = record(folder_.trials(), outcome);
    log_outcome(outcome, "trial", "validation accuracy");
    return recorded;
  }

  Outcome train(const Experiment& experiment, const Run& run, bool is_trial) {
    try {
      return take_steps(experiment, run, is_trial);
    } catch (const std::exception& error) {
      if (is_out_of_memory(error)) {
        refuse_for_memory(experiment.protocol, run);
      }
      throw;
    }
  }

  Outcome take_steps(const Experiment& experiment, const Run& run, bool is_trial) {
    Training training(experiment, run);
    const bool resumed = training.load(folder_.checkpoint());
    crew_.start(run, is_trial, resumed ? folder_.checkpoint() : "");
    if (resumed) {
      spdlog::info("{}: carrying on from step {}", describe(run), training.outcome().steps);
    }
    progress_.describe(describe(run));
    double unspent = run_cost(experiment, run);
    const std::chrono::duration<double> interval(arguments_.checkpoint_seconds);
    for (auto saved = Clock::now(); !training.done();) {
      const int signal = crew_.step();
      if (training.outcome().steps > 0 && (signal != 0 || Clock::now() - saved >= interval)) {
        training.save(folder_.checkpoint());
        saved = Clock::now();
      }
      if (signal != 0) {
        throw Stopped(signal);
      }
      training.step();
      progress_.advance(step_cost(run));
      unspent -= step_cost(run);
    }
    progress_.skip(unspent);
    const auto& outcome = training.finish();
    if (arguments_.save_models && !is_trial && !outcome.diverged) {
      save_state_dict(training.network(), folder_.weights(run));
    }
    return outcome;
  }

  const Outcome& record(Ledger& ledger, const Outcome& outcome) {
    const auto& recorded = ledger.record(outcome);
    remove_file(folder_.checkpoint());
    progress_.clear();
    return recorded;
  }

  const CompareArguments& arguments_;
  SweepFolder& folder_;
  Crew crew_;
  Progress progress_{0};
};

}  // namespace

void run_sweep(const CompareArguments& arguments, const Experiment& experiment,
               const std::optional<Experiment>& validation, SweepFolder& folder,
               Communicator& ranks) {
  const Interruption interruption;
  try {
    Sweep(arguments, folder, ranks).run(experiment, validation);
  } catch (const Stopped&) {
    spdlog::info("interrupted. To carry on, give the same flags with --resume and --out {:?}",
                 arguments.out);
    // A launcher takes an end by a signal for a crash.
    if (ranks.size() > 1) {
      throw;
    }
  }
}

}  // namespace fwdgrad::apps
