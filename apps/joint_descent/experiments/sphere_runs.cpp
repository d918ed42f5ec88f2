// The library's optimisers on the spheres. The loss and its gradient read the tensors' memory,
// since LibTorch's operators would take many times as long as all the rest.
#include <ATen/ops/from_blob.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <memory>
#include <numeric>
#include <utility>

#include "apps/joint_descent/experiments/sphere.h"
#include "fwdgrad/joint/joint.h"
#include "fwdgrad/runtime/key.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::apps {
namespace {

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

at::Tensor view_of(std::span<double> values) {
  return at::from_blob(values.data(), {std::ssize(values)}, at::kDouble);
}

/// f(P z), where the reflection P = I - 2 q q^T couples the blocks, or else is I.
class SphereProblem {
 public:
  explicit SphereProblem(const SphereCell& cell) {
    for (const int64_t size : {cell.trained, cell.tuned}) {
      const auto last = static_cast<double>(std::max<int64_t>(size - 1, 1));
      for (int64_t i = 0; i < size; ++i) {
        curvatures_.push_back(1 + ((cell.condition - 1) * static_cast<double>(i) / last));
        if (cell.coupled) {
          mirror_.push_back(1 / std::sqrt(2 * static_cast<double>(size)));
        }
      }
    }
    for (const double curvature : curvatures_) {
      z.push_back(1 / std::sqrt(static_cast<double>(curvatures_.size()) * curvature));
    }
    reflect(z);
    scratch_ = z;
  }

  [[nodiscard]] double value() {
    std::span<const double> point = z;
    if (!mirror_.empty()) {
      point = scratch_ = z;
      reflect(scratch_);
    }
    return std::transform_reduce(point.begin(), point.end(), curvatures_.begin(), 0.0, std::plus{},
                                 [](double at, double curvature) { return curvature * at * at; }) /
           2;
  }

  void gradient(std::span<double> out) const {
    std::ranges::copy(z, out.begin());
    reflect(out);
    std::ranges::transform(out, curvatures_, out.begin(), std::multiplies{});
    reflect(out);
  }

  std::vector<double> z;

 private:
  void reflect(std::span<double> point) const {
    const double along = 2 * dot(mirror_, point);
    for (size_t i = 0; i < mirror_.size(); ++i) {
      point[i] -= along * mirror_[i];
    }
  }

  std::vector<double> curvatures_;
  std::vector<double> mirror_;
  std::vector<double> scratch_;
};

/// What the theory's checks change.
struct SphereVariant {
  double smoothing = 1e-7;
  double variance_constant = 0;
  bool logarithm = false;
};

/// One run: a problem, and an optimiser whose tensors are views of it.
class SphereDescent {
 public:
  SphereDescent(const SphereCell& cell, detail::Key key, const SphereVariant& variant = {})
      : problem(cell), gradient_(problem.z.size()), objective_([this, variant] {
          loss_ = variant.logarithm ? std::log(problem.value()) : problem.value();
          return loss_view_;
        }) {
    const auto x = view_of(std::span(problem.z).first(cell.trained));
    const auto y = view_of(std::span(problem.z).last(cell.tuned));
    const optim::GradientFeed feed(
        [this, x, grad = view_of(std::span(gradient_).first(cell.trained))](const Objective& loss) {
          problem.gradient(gradient_);
          x.mutable_grad() = grad;
          return loss();
        });
    const Tunables all{view_of(problem.z)};
    switch (cell.method) {
      case SphereMethod::kGldSearch:
        optimizer = std::make_unique<optim::GLDSearch>(
            all, optim::GLDSearchOptions{.cache_loss = true, .seed = key.value});
        break;
      case SphereMethod::kGldFast:
        optimizer = std::make_unique<optim::GLDFast>(
            all, optim::GLDFastOptions{
                     .condition_number = cell.condition, .cache_loss = true, .seed = key.value});
        break;
      case SphereMethod::kJd:
        sgd_ = std::make_unique<torch::optim::SGD>(std::vector{x}, 1 / cell.condition);
        optimizer = std::make_unique<optim::JointDescent>(
            *sgd_, Tunables{y},
            optim::JointDescentOptions{
                .train_probability = cell.train_probability, .cache_loss = true, .seed = key.value},
            feed);
        break;
      default:
        optimizer = std::make_unique<optim::AcceleratedJointDescent>(
            std::vector{x}, Tunables{y},
            optim::AcceleratedJointDescentOptions{
                .strong_convexity = 1,
                .smoothness = cell.condition,
                .variance_bound = cell.method == SphereMethod::kAjdSafe
                                      ? optim::VarianceBound::kSafe
                                      : optim::VarianceBound::kTight,
                .variance_constant = variant.variance_constant,
                .train_probability = cell.train_probability,
                .smoothing = variant.smoothing,
                .seed = key.value},
            feed);
    }
  }

  /// Returns f after one more iteration.
  double step() {
    optimizer->descend(objective_);
    return problem.value();
  }

  [[nodiscard]] optim::AcceleratedJointDescent& accelerated() const {
    return dynamic_cast<optim::AcceleratedJointDescent&>(*optimizer);
  }

  SphereProblem problem;
  std::unique_ptr<optim::ClosureOptimizer> optimizer;

 private:
  std::vector<double> gradient_;
  double loss_ = 0;
  at::Tensor loss_view_ = view_of({&loss_, 1});
  Objective objective_;
  std::unique_ptr<torch::optim::SGD> sgd_;
};

constexpr SphereCell kTightCell{.method = SphereMethod::kAjdTight};

/// Stops at the target, at `limit` iterations, or when f has grown a million times.
SphereRun run_to_target(SphereDescent& descent, int64_t limit) {
  SphereRun run;
  double value = descent.problem.value();
  while (!run.converged && run.iterations < limit && value < 5e5) {
    const double before = std::exchange(value, descent.step());
    run.monotone = run.monotone && value <= before;
    run.converged = value <= kSphereTarget;
    const auto iteration = static_cast<double>(++run.iterations);
    if (run.curve.empty() || iteration > 1.05 * run.curve.back().x || run.converged) {
      run.curve.push_back({.x = iteration, .y = value});
    }
  }
  run.values = descent.optimizer->evaluations().values;
  run.gradients = descent.optimizer->evaluations().gradients;
  return run;
}

bool gld_ignores_transform(detail::Key key) {
  const SphereCell cell{.method = SphereMethod::kGldSearch};
  SphereDescent plain(cell, key);
  SphereDescent transformed(cell, key, {.logarithm = true});
  for (int iteration = 0; iteration < 2000; ++iteration) {
    plain.step();
    transformed.step();
  }
  return plain.problem.z == transformed.problem.z;
}

/// With v = z, AJD's step is -g / (rho beta), which shows its estimate g.
void measure_estimate(detail::Key key, SphereChecks& checks) {
  constexpr int kDraws = 200'000;
  SphereDescent descent(kTightCell, key);
  const double scale = descent.accelerated().variance_constant() * kTightCell.condition;
  const auto start = descent.problem.z;
  std::vector<double> error(start.size());
  descent.problem.gradient(error);
  const double length = std::sqrt(dot(error, error));
  for (int draw = 0; draw < kDraws; ++draw) {
    descent.step();
    for (size_t i = 0; i < start.size(); ++i) {
      const double g = scale * (start[i] - std::exchange(descent.problem.z[i], start[i]));
      error[i] -= g / kDraws;
      checks.estimate_square += g * g / kDraws;
    }
    descent.accelerated().restart();
  }
  checks.estimate_bias = std::sqrt(dot(error, error)) / length;
}

/// The potential f + |v|^2 / 2 should shrink by 1 - a an iteration on average.
double worst_potential(SphereMethod method, detail::Key key) {
  constexpr int kRuns = 100;
  const SphereCell cell{.method = method};
  std::deque<SphereDescent> descents;
  for (int run = 0; run < kRuns; ++run) {
    descents.emplace_back(cell, key.fold(run));
  }
  auto& first = descents.front();
  const double a = 1 / (first.accelerated().variance_constant() * std::sqrt(cell.condition));
  double bound = first.problem.value() + (dot(first.problem.z, first.problem.z) / 2);
  double worst = 0;
  // The potential is at least f, so the second test ends a run that fails to converge.
  for (double mean_value = 1; mean_value > kSphereTarget && worst < 10;) {
    mean_value = 0;
    double mean_square = 0;
    for (auto& descent : descents) {
      mean_value += descent.step() / kRuns;
      const auto v = descent.accelerated().momentum_point();
      mean_square += dot(v, v) / kRuns;
    }
    bound *= 1 - a;
    worst = std::max(worst, (mean_value + (mean_square / 2)) / bound);
  }
  return worst;
}

double share_diverged_at_half(detail::Key key) {
  constexpr int kRuns = 21;
  const double tight = SphereDescent(kTightCell, key).accelerated().variance_constant();
  int diverged = 0;
  for (int run = 0; run < kRuns; ++run) {
    SphereDescent descent(kTightCell, key.fold(run), {.variance_constant = tight / 2});
    run_to_target(descent, 100'000);
    diverged += descent.problem.value() >= 5e5 ? 1 : 0;
  }
  return static_cast<double>(diverged) / kRuns;
}

double stalled_level(double smoothing, detail::Key key) {
  constexpr int kSettling = 10'000;
  constexpr int kAveraged = 100'000;
  SphereDescent descent(kTightCell, key, {.smoothing = smoothing});
  double sum = 0;
  for (int iteration = -kSettling; iteration < kAveraged; ++iteration) {
    const double value = descent.step();
    sum += iteration >= 0 ? value : 0;
  }
  return sum / kAveraged / (smoothing * smoothing);
}

}  // namespace

std::vector<SphereRun> descend_spheres(const SphereEntry& entry, uint64_t seed) {
  const auto& cell = entry.cell;
  const detail::Key key = detail::Key{seed}
                              .fold(detail::Purpose::kRun)
                              .fold(static_cast<uint64_t>(cell.method))
                              .fold(std::bit_cast<uint64_t>(cell.condition))
                              .fold(cell.trained)
                              .fold(cell.tuned);
  std::vector<SphereRun> runs(entry.runs);
  detail::parallel_for_each(entry.runs, 1, [&](int64_t run) {
    SphereDescent descent(cell, key.fold(run));
    runs[run] = run_to_target(descent, std::max<int64_t>(std::llround(10 * entry.expected), 1000));
  });
  return runs;
}

SphereChecks check_sphere_theory(uint64_t seed) {
  const detail::Key key = detail::Key{seed}.fold(detail::Purpose::kSearch);
  SphereChecks checks{.ignores_transform = gld_ignores_transform(key.fold(0)),
                      .safe_potential = worst_potential(SphereMethod::kAjdSafe, key.fold(1)),
                      .tight_potential = worst_potential(SphereMethod::kAjdTight, key.fold(2)),
                      .diverged_at_half = share_diverged_at_half(key.fold(3))};
  measure_estimate(key.fold(4), checks);
  for (const double smoothing : {1e-5, 1e-4, 1e-3, 1e-2}) {
    checks.floors[smoothing] =
        stalled_level(smoothing, key.fold(std::bit_cast<uint64_t>(smoothing)));
  }
  return checks;
}

}  // namespace fwdgrad::apps
