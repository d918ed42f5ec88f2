#include "apps/mnist_compare/crew.h"

#include <algorithm>
#include <cstring>

#include "apps/mnist_compare/interruption.h"
#include "apps/support/ranks.h"
#include "apps/support/report/file_contents.h"

namespace fwdgrad::apps {
namespace {

enum class Order : char { kListen, kStartRun, kStartTrial, kStep, kEnd };

struct RollCall {
  /// Rank 0's.
  Order order;
  /// One that any rank has received, or 0.
  int signal;
};

/// A signal reaches the ranks at different moments. This is how they agree on when it came.
RollCall call_roll(Communicator& ranks, Order order) {
  const auto answers =
      ranks.gather(std::string{static_cast<char>(order), static_cast<char>(Interruption::noted())});
  RollCall result{.order = static_cast<Order>(answers.front().at(0)), .signal = 0};
  for (const auto& answer : answers) {
    result.signal = std::max<int>(result.signal, answer.at(1));
  }
  return result;
}

Run broadcast_run(Communicator& ranks, Run run) {
  const auto bytes = ranks.broadcast({reinterpret_cast<const char*>(&run), sizeof(run)});
  std::memcpy(&run, bytes.data(), sizeof(run));
  return run;
}

}  // namespace

void Crew::start(const Run& run, bool trial, const std::filesystem::path& checkpoint) {
  if (ranks_.size() > 1) {
    call_roll(ranks_, trial ? Order::kStartTrial : Order::kStartRun);
    broadcast_run(ranks_, run);
    ranks_.broadcast(checkpoint.empty() ? "" : read_bytes(checkpoint));
  }
}

int Crew::step() { return call_roll(ranks_, Order::kStep).signal; }

void Crew::dismiss() {
  if (ranks_.size() > 1) {
    if (const int signal = call_roll(ranks_, Order::kEnd).signal; signal != 0) {
      throw Stopped(signal);
    }
  }
}

void follow_sweep(Communicator& ranks, Experiment experiment,
                  const std::optional<Experiment>& validation) {
  const Interruption interruption;
  experiment.accuracy_points = 0;  // Only rank 0 evaluates.
  std::optional<Training> training;
  for (;;) {
    const auto [order, signal] = call_roll(ranks, Order::kListen);
    if (order == Order::kStartRun || order == Order::kStartTrial) {
      const auto run = broadcast_run(ranks, {});
      const auto checkpoint = ranks.broadcast({});
      training.reset();
      // Backprop has no population to share.
      if (run.method != Method::kBackprop) {
        training.emplace(order == Order::kStartTrial ? validation.value_or(experiment) : experiment,
                         run);
        TORCH_CHECK(checkpoint.empty() || training->load_bytes(checkpoint),
                    "rank 0's checkpoint is for another run");
      }
    } else if (signal != 0) {
      throw Stopped(signal);
    } else if (order == Order::kEnd) {
      return;
    } else if (training) {
      training->step();
    }
  }
}

}  // namespace fwdgrad::apps
