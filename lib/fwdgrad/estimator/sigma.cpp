#include "fwdgrad/estimator/sigma.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <cmath>

#include "fwdgrad/distributed/sharded.h"

namespace fwdgrad::detail {
namespace {

constexpr int64_t kTrialDirections = 8;
/// The sigmas that are tried lie this factor apart: the square root of 10.
constexpr double kRung = 3.1622776601683795;
constexpr int kRungs = 11;
/// On a flat loss, sigma grows towards this however small the weights are, since they may have
/// started near zero.
constexpr double kFlatLimit = 0.5;
/// Two trials lie on a plateau if their slopes differ by less than the first of these shares. At
/// the second, no better pair is looked for.
constexpr double kAgreement = 0.25;
constexpr double kCloseAgreement = 0.1;

struct Trial {
  double sigma = 0;
  at::Tensor slopes;
  /// Their root mean square.
  double size = 0;
  /// Whether the loss's mean rise swamps the differences between members, or a loss is not finite.
  bool is_too_far = false;

  [[nodiscard]] double disagreement(const Trial& other) const {
    const auto gap = std::sqrt(slopes.sub(other.slopes).square().mean().item<double>());
    const double share = gap / std::max(size, other.size);
    return std::isfinite(share) ? share : 1;
  }
};

Trial try_sigma(const Task& task, Variables& variables, double sigma) {
  Task trial = task;
  std::vector<at::Tensor> rises;
  for (int64_t done = 0; done < kTrialDirections; done += task.options.population) {
    trial.key = Key{task.options.seed}.fold(Purpose::kSigma).fold(done);
    Request request = trial.request(trial.draw(variables.layout()));
    request.stencil = {.steps = {sigma, -sigma}, .centred = true, .span = 2 * sigma};
    request.outputs = false;
    const Members members{.count = std::min(task.options.population, kTrialDirections - done)};
    const auto measured =
        sharded(variables.measurer(request), task.ranks)->measure(members, /*with_sums=*/false);
    rises.push_back(measured.losses.cpu().to(at::kDouble) - measured.loss.cpu());
  }
  const auto rise = at::cat(rises, 1);
  const auto spread = rise[0] - rise[1];
  // A one-sided slope contains the rise, and so tolerates less of it.
  const bool one_sided = std::holds_alternative<OneSided>(task.options.probe);
  const double limit = (one_sided ? 0.5 : 3) * std::sqrt(spread.square().nanmean().item<double>());
  const auto slopes = usable(one_sided ? rise[0] / sigma : spread / (2 * sigma));
  return {.sigma = sigma,
          .slopes = slopes,
          .size = std::sqrt(slopes.square().mean().item<double>()),
          .is_too_far = !(rise.nanmean().item<double>() <= limit)};
}

/// Whether wider trials, given by their sizes, have met the jumps of a step function. Below the
/// nearest jump, only the function's smooth parts show, and those agree. Jumps add to the slopes,
/// so that one trial is far steeper, or all are about as steep over several rungs. Curvature would
/// have flattened those.
bool has_jumps(const std::vector<double>& wider, const Trial& narrower) {
  return !wider.empty() && (std::ranges::max(wider) > 2 * narrower.size ||
                            (wider.size() > 3 && std::ranges::min(wider) > 0.9 * narrower.size));
}

double largest_rung(double size) {
  return kUsualSigma *
         std::pow(kRung, std::floor(std::log(size / 2 / kUsualSigma) / std::log(kRung)));
}

/// Goes down from the `highest` trial, and returns the middle of the pair that agrees best. Without
/// a plateau, it returns the largest sigma that is not too far.
double search_down(const Task& task, Variables& variables, Trial highest) {
  std::optional<double> largest;
  std::optional<double> best;
  double least_disagreement = kAgreement;
  std::vector<double> sizes;
  Trial upper = std::move(highest);
  for (int rung = 1; rung < kRungs && least_disagreement > kCloseAgreement; ++rung) {
    if (!upper.is_too_far && upper.size > 0) {
      largest = largest.value_or(upper.sigma);
      sizes.push_back(upper.size);
    }
    Trial lower = try_sigma(task, variables, upper.sigma / kRung);
    if (const double gap = upper.disagreement(lower);
        gap < least_disagreement && !has_jumps(sizes, upper)) {
      least_disagreement = gap;
      best = std::sqrt(upper.sigma * lower.sigma);
    } else if (best) {
      break;
    }
    upper = std::move(lower);
  }
  return best.value_or(largest.value_or(kUsualSigma));
}

}  // namespace

ChosenSigma measure_sigma(const Task& task, Variables& variables) {
  const Trial usual = try_sigma(task, variables, kUsualSigma);
  const double largest = largest_rung(variables.size());
  if (usual.size > 0 &&
      usual.disagreement(try_sigma(task, variables, kUsualSigma * kRung)) < kAgreement) {
    // A small batch may have no jump that near.
    const double wider = largest / 10;
    const Trial trial = wider < 2 * kUsualSigma * kRung ? usual : try_sigma(task, variables, wider);
    if (trial.is_too_far || !has_jumps({trial.size}, usual)) {
      return {.is_settled = true};
    }
  }
  Trial highest = try_sigma(task, variables, largest);
  while (highest.size == 0 && !highest.is_too_far && highest.sigma * kRung < kFlatLimit) {
    highest = try_sigma(task, variables, highest.sigma * kRung);
  }
  // A batch on which the loss is flat, or fails, shows nothing. The next step measures again.
  if (usual.size == 0 && highest.size == 0) {
    return {.value = highest.is_too_far ? kUsualSigma : highest.sigma};
  }
  return {.value = search_down(task, variables, std::move(highest)), .is_settled = true};
}

ChosenSigma sigma_after_tell(const Task& task, const Estimate& estimate) {
  if (2 * estimate.zero_slopes() <= estimate.slopes.numel()) {
    return {.value = estimate.sigma, .is_settled = estimate.failures() < estimate.slopes.numel()};
  }
  const bool is_flat = estimate.zero_slopes() == estimate.slopes.numel();
  const double size = std::max(typical_size(task.parameters), is_flat ? 2 * kFlatLimit : 0);
  const double largest = std::max(largest_rung(size), estimate.sigma);
  return {.value = std::min(estimate.sigma * kRung, largest)};
}

double typical_size(at::TensorList tensors) {
  const auto squares = tensors.front().new_zeros({}, at::kDouble);
  int64_t count = 0;
  for (const auto& tensor : tensors) {
    squares.add_(at::linalg_vector_norm(tensor).to(at::kDouble).square());
    count += tensor.numel();
  }
  const double size = std::sqrt(squares.item<double>() / static_cast<double>(count));
  return std::isfinite(size) && size > 0 ? size : 1;
}

}  // namespace fwdgrad::detail
