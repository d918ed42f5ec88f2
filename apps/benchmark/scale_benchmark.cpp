// Measures what forward-only training is for: large models and long sequences. Peak memory belongs
// to a process, so each run measures one method, and compare.py sets them side by side.
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <torch/nn/modules/rnn.h>

#include "apps/benchmark/gauges.h"
#include "apps/support/app.h"
#include "apps/support/flags.h"
#include "apps/support/hardware.h"
#include "fwdgrad/estimator/variables.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/operators/dual_level.h"
#include "fwdgrad/optim/adam.h"
#include "fwdgrad/optim/lean_es.h"

namespace fwdgrad::apps {
namespace {

constexpr int64_t kWide = 2048;

/// 784 inputs, `depth` hidden layers of 2048 and 10 classes, with a random batch.
struct WideProblem {
  Mlp mlp;
  at::Tensor inputs;
  at::Tensor labels;

  WideProblem(int64_t depth, int64_t examples)
      : mlp({.sizes = sizes(depth)}),
        inputs(at::randn({examples, 784})),
        labels(at::randint(10, {examples}, at::kLong)) {}

  [[nodiscard]] Objective objective() const { return mlp->cross_entropy(inputs, labels); }

  void infer() const {
    const at::NoGradGuard no_graph;
    objective()();
  }

  static std::vector<int64_t> sizes(int64_t depth) {
    std::vector<int64_t> result(depth + 2, kWide);
    result.front() = 784;
    result.back() = 10;
    return result;
  }
};

void print_step(const std::function<void()>& step) {
  forget_peak_memory();
  const double milliseconds = median_milliseconds(step, 3);
  fmt::print("{{\"milliseconds\": {:.1f}, \"peak_mib\": {:.1f}}}\n", milliseconds,
             peak_memory_mib());
}

/// 13 hidden layers have 52 million weights.
void measure_large_model(const std::string& method) {
  const WideProblem problem(13, 100);
  if (method == "inference") {
    print_step([&] { problem.infer(); });
  } else if (method == "lean-es") {
    optim::LeanES es(*problem.mlp, 1e-7);
    print_step([&] { es.step(problem.objective()); });
  } else {
    optim::Adam adam(problem.mlp->parameters(), 1e-4);
    print_step([&] {
      adam.zero_grad();
      problem.objective()().backward();
      adam.step();
    });
  }
}

void measure_unrolled(const std::string& method, int64_t length) {
  torch::nn::RNNCell cell(32, 256);
  const auto input = at::randn({100, 32});
  const auto loss = [&] {
    at::Tensor state;
    for (int64_t time = 0; time < length; ++time) {
      state = cell->forward(input, state);
    }
    return state.square().mean();
  };
  Estimator estimator(*cell,
                      {.population = 4, .probe = method == "es" ? Probe(Antithetic{}) : Dual{}});
  print_step([&] {
    if (method == "bp") {
      loss().backward();
    } else {
      estimator.backward(loss);
    }
  });
}

/// The mean square of z over 500 Euler steps of the Lorenz system. `logarithms` is `[..., 2]`.
at::Tensor lorenz(const at::Tensor& logarithms) {
  const auto rates = logarithms.exp().unbind(-1);
  auto x = at::scalar_tensor(1.2);
  auto y = at::scalar_tensor(1.3);
  auto z = at::scalar_tensor(1.6);
  auto total = z.square();
  for (int step = 0; step < 500; ++step) {
    const auto dx = rates[0] * (y - x);
    const auto dy = (x * (rates[1] - z)) - y;
    const auto dz = (x * y) - (8.0 / 3 * z);
    x = x + (0.002 * dx);
    y = y + (0.002 * dy);
    z = z + (0.002 * dz);
    total = total + z.square();
  }
  return total / 500;
}

/// Beside the same 32 members as one more dimension of plain or dual tensors.
void measure_cheap(const std::string& method) {
  const at::NoGradGuard no_graph;
  const bool dual = method == "fg";
  const auto logarithms = at::tensor({2.3F, 3.3F});
  Estimator estimator({logarithms},
                      {.population = dual ? 32 : 16, .probe = dual ? Probe(Dual{}) : Antithetic{}});
  const auto by_hand = [&] {
    if (dual) {
      const detail::DualLevel level;
      lorenz(at::_make_dual(logarithms.repeat({32, 1}), at::randn({32, 2}), level.id()));
    } else {
      lorenz(logarithms + (1e-3 * at::randn({32, 2})));
    }
  };
  const auto estimate = [&] { estimator.estimate([&] { return lorenz(logarithms); }); };
  const double theirs = median_milliseconds(by_hand, 9);
  fmt::print("{{\"by_hand\": {:.1f}, \"milliseconds\": {:.1f}}}\n", theirs,
             median_milliseconds(estimate, 9));
}

/// Each member has one example. Inference runs on as many rows as the members' passes add up to.
void measure_low_rank(int64_t pairs) {
  const WideProblem members(2, pairs);
  const WideProblem rows(2, 2 * pairs);
  Estimator estimator(*members.mlp,
                      {.population = pairs, .probe = Antithetic{}, .rank = 1, .split_batch = true});
  const auto objective = members.objective();
  const auto task = detail::Task::of(estimator, objective);
  const auto evaluate = [&] {
    const at::NoGradGuard no_graph;
    const auto request = task.request(task.draw(task.weights));
    return task.with_runner([&](detail::LossRunner& runner) {
      return detail::variables_for(task, runner)
          ->measurer(request)
          ->measure(request.everyone(), /*with_sums=*/false);
    });
  };
  const double inference = median_milliseconds([&] { rows.infer(); }, 9);
  const double evaluation = median_milliseconds(evaluate, 9);
  const double estimate = median_milliseconds([&] { estimator.estimate(objective); }, 9);
  fmt::print("{{\"inference\": {:.1f}, \"evaluation\": {:.1f}, \"estimate\": {:.1f}}}\n", inference,
             evaluation, estimate);
}

void benchmark_scale(CLI::App& app, int argc, char** argv) {
  std::string method;
  int64_t length = 1000;
  int64_t pairs = 1024;
  Hardware hardware{.device = "cpu", .threads = 2};
  app.require_subcommand(1);
  app.add_option("--threads", hardware.threads)->transform(whole_number(1, 1024));
  auto* large = app.add_subcommand("large", "A step on 52 million weights")->fallthrough();
  large->add_option("--method", method)
      ->required()
      ->check(CLI::IsMember({"inference", "lean-es", "adam"}));
  auto* unrolled = app.add_subcommand("unrolled", "A step on a recurrent cell")->fallthrough();
  unrolled->add_option("--method", method)->required()->check(CLI::IsMember({"fg", "es", "bp"}));
  unrolled->add_option("--length", length)->transform(whole_number(1, 100'000));
  auto* low_rank = app.add_subcommand("low-rank", "Low-rank ES beside inference")->fallthrough();
  low_rank->add_option("--pairs", pairs)->transform(whole_number(1, 100'000));
  auto* cheap = app.add_subcommand("cheap", "A long unroll of scalars")->fallthrough();
  cheap->add_option("--method", method)->required()->check(CLI::IsMember({"fg", "es"}));
  app.parse(argc, argv);

  hardware.acquire();
  if (large->parsed()) {
    measure_large_model(method);
  } else if (unrolled->parsed()) {
    measure_unrolled(method, length);
  } else if (cheap->parsed()) {
    measure_cheap(method);
  } else {
    measure_low_rank(pairs);
  }
}

}  // namespace
}  // namespace fwdgrad::apps

int main(int argc, char** argv) {
  return fwdgrad::apps::run_app(
      "scale_benchmark", "Prints times in ms, and peak memory, on the CPU as JSON.",
      [&](CLI::App& app) { fwdgrad::apps::benchmark_scale(app, argc, argv); });
}
