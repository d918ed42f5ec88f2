#include "fwdgrad/joint/accelerated.h"

#include <ATen/ops/tensor.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kAcceleratedName = "fwdgrad::optim::AcceleratedJointDescent";
constexpr size_t kTrained = 0;
constexpr size_t kTuned = 1;

/// Checks the options, and fills in the variance constant.
AcceleratedJointDescentOptions completed(AcceleratedJointDescentOptions options,
                                         const detail::Block& tuned) {
  detail::check_positive(kAcceleratedName, "strong_convexity", options.strong_convexity);
  detail::check_positive(kAcceleratedName, "smoothness", options.smoothness);
  TORCH_CHECK_VALUE(options.strong_convexity <= options.smoothness, kAcceleratedName,
                    ": strong_convexity must be at most smoothness, but they are ",
                    options.strong_convexity, " and ", options.smoothness, ".");
  detail::check_train_probability(kAcceleratedName, options.train_probability);
  detail::check_positive(kAcceleratedName, "smoothing", options.smoothing);
  TORCH_CHECK_VALUE(options.smoothing >= tuned.epsilon(), kAcceleratedName,
                    ": smoothing must be at least the epsilon of the tuned variables' dtype, ",
                    tuned.epsilon(), ", but is ", options.smoothing, ".");

  double& rho = options.variance_constant;
  TORCH_CHECK_VALUE(rho == 0 || (std::isfinite(rho) && rho >= 1), kAcceleratedName,
                    ": variance_constant must be finite and at least 1, or 0 to take the bound, "
                    "but is ",
                    rho, ".");
  if (rho == 0) {
    const double p = options.train_probability;
    const auto n = static_cast<double>(tuned.size());
    rho = options.variance_bound == VarianceBound::kSafe ? 4 * (n + 4) / std::min(p, 1 - p)
                                                         : std::max(1 / p, (n + 2) / (1 - p));
  }
  return options;
}

}  // namespace

AcceleratedJointDescent::AcceleratedJointDescent(const std::vector<at::Tensor>& trained,
                                                 const Tunables& tuned,
                                                 const AcceleratedJointDescentOptions& options,
                                                 GradientFeed feed)
    : ClosureOptimizer(kAcceleratedName, {detail::Block(trained).unfrozen(), detail::Block(tuned)},
                       options.seed),
      options_(completed(options, block(kTuned))),
      feed_(std::move(feed)) {}

double AcceleratedJointDescent::iterate(const Objective& objective, detail::Tally& tally) {
  const double alpha = options_.strong_convexity;
  const double h = 1 / (variance_constant() * options_.smoothness);
  const double a = std::sqrt(alpha / options_.smoothness) / variance_constant();
  const size_t split = block(kTrained).size();
  const size_t size = split + block(kTuned).size();

  std::vector<double> z(size);
  block(kTrained).read(std::span(z).first(split));
  block(kTuned).read(std::span(z).subspan(split));
  if (v_.empty()) {
    v_ = z;
  }
  std::vector<double> w(size);
  for (size_t i = 0; i < size; ++i) {
    w[i] = z[i] + (a / (1 + a) * (v_[i] - z[i]));
  }

  std::vector<double> g(size);
  double loss = 0;
  try {
    write(w);
    loss = tally.toss(options_.train_probability)
               ? measure_trained(objective, tally, std::span(g).first(split))
               : measure_tuned(objective, tally, std::span(g).subspan(split));
  } catch (...) {
    write(z);
    throw;
  }

  for (size_t i = 0; i < size; ++i) {
    v_[i] += (a * (w[i] - v_[i])) - (a / alpha * g[i]);
    w[i] -= h * g[i];
  }
  if (loss == detail::kFailedLoss || !can_hold(w) || !can_hold(v_)) {
    // With the same v, the next iteration would fail at the same w.
    restart();
    write(z);
    return detail::kFailedLoss;
  }
  block(kTuned).clamp(std::span(v_).subspan(split));
  block(kTuned).clamp(std::span(w).subspan(split));
  write(w);
  return loss;
}

double AcceleratedJointDescent::measure_trained(const Objective& objective, detail::Tally& tally,
                                                std::span<double> g) {
  zero_grad();
  const double loss = detail::loss_number(feed_.backward(objective));
  block(kTrained).read_gradient(g);
  ++tally.evaluations.gradients;
  tally.evaluations.failures += loss == detail::kFailedLoss || !block(kTrained).can_hold(g) ? 1 : 0;
  for (double& slope : g) {
    slope /= options_.train_probability;
  }
  return loss;
}

double AcceleratedJointDescent::measure_tuned(const Objective& objective, detail::Tally& tally,
                                              std::span<double> g) const {
  const double loss = tally.value_of(objective);
  std::vector<float> direction(g.size());
  tally.draw_normals(0, direction);
  std::vector<double> probe(g.size());
  block(kTuned).read(probe);
  for (size_t i = 0; i < g.size(); ++i) {
    probe[i] += options_.smoothing * direction[i];
  }
  block(kTuned).clamp(probe);
  block(kTuned).write(probe);
  const double slope = (tally.value_of(objective) - loss) / options_.smoothing;
  for (size_t i = 0; i < g.size(); ++i) {
    g[i] = slope / (1 - options_.train_probability) * direction[i];
  }
  return loss;
}

void AcceleratedJointDescent::write(std::span<const double> point) const {
  block(kTrained).write(point.first(block(kTrained).size()));
  block(kTuned).write(point.last(block(kTuned).size()));
}

bool AcceleratedJointDescent::can_hold(std::span<const double> point) const {
  return block(kTrained).can_hold(point.first(block(kTrained).size())) &&
         block(kTuned).can_hold(point.last(block(kTuned).size()));
}

void AcceleratedJointDescent::save_state(torch::serialize::OutputArchive& archive) const {
  feed_.save(archive);
  archive.write("momentum_point", at::tensor(v_, at::kDouble), /*is_buffer=*/true);
}

void AcceleratedJointDescent::load_state(torch::serialize::InputArchive& archive) {
  at::Tensor saved;
  archive.read("momentum_point", saved, /*is_buffer=*/true);
  feed_.load(archive);
  v_.resize(saved.numel());
  detail::Block(Tunables{saved}).read(v_);
}

}  // namespace fwdgrad::optim
