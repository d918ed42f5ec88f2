#include "fwdgrad/optim/snes.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "fwdgrad/estimator/method_options.h"
#include "fwdgrad/estimator/task.h"
#include "fwdgrad/optim/steps.h"
#include "fwdgrad/rules/nes_utilities.h"
#include "fwdgrad/runtime/copies.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad {
namespace detail {
namespace {

constexpr std::string_view kSnesName = "fwdgrad::optim::SNES";

ScaledNoise& scaled_noise_of(const Estimator& estimator) {
  return dynamic_cast<ScaledNoise&>(*estimator.options().noise);
}

}  // namespace

EstimatorOptions snes_options(const optim::SNESOptions& options,
                              const std::vector<at::Tensor>& parameters) {
  TORCH_CHECK_VALUE(std::isfinite(options.sigma) && options.sigma > 0, kSnesName,
                    ": sigma must be finite and positive, but is ", options.sigma, ".");
  TORCH_CHECK_VALUE(options.population == 0 || options.population >= 2, kSnesName,
                    ": population must be at least 2, or 0 for the default, but is ",
                    options.population, ".");
  const auto noise =
      std::make_shared<SNESNoise>(SNESNoiseOptions{.path_weight = options.path_weight});
  noise->set_scales(std::vector{options.sigma});
  const auto dimension = static_cast<double>(std::max<int64_t>(ModelSize(parameters).weights, 1));
  const int64_t usual = 4 + static_cast<int64_t>(3 * std::log(dimension));
  return {.population = options.population > 0 ? options.population : usual,
          .probe = Plain{.sigma = 1},
          .seed = options.seed,
          .rule = NESUtilities{},
          .noise = noise,
          .accept_noisy_loss = options.accept_noisy_loss};
}

std::vector<at::Tensor> snes_sigma(const Estimator& estimator) {
  return copies_of(scaled_noise_of(estimator).scales_for(Task::of(estimator).weights));
}

void set_snes_sigma(Estimator& estimator, const std::vector<at::Tensor>& sigma) {
  scaled_noise_of(estimator).set_scales(ScaledNoise(sigma).scales_for(Task::of(estimator).weights));
}

std::vector<double> snes_losses(const Candidates& candidates, const Objective& objective,
                                bool is_first) {
  std::vector<double> losses(candidates.size());
  for (int64_t i = 0; i < candidates.size(); ++i) {
    losses[i] = candidates.evaluate(i, [&] { return objective().item<double>(); });
  }
  const bool all_equal = std::ranges::count(losses, losses.front()) == std::ssize(losses);
  TORCH_CHECK_VALUE(!is_first || !all_equal || !std::isfinite(losses.front()), kSnesName,
                    ": the closure gave the same loss for every candidate of the first step. It "
                    "must read the parameters themselves, because an array or a pointer that was "
                    "taken from them earlier does not see the candidates. If the loss is really "
                    "flat here, raise sigma, or use ask and tell.");
  return losses;
}

void BestCandidate::consider(const Candidates& candidates, const at::Tensor& losses) {
  const auto [lowest, index] = failures_last(losses).min(0);
  if (lowest.item<double>() < loss) {
    weights = candidates[index.item<int64_t>()];
    loss = lowest.item<double>();
  }
}

void BestCandidate::save(torch::serialize::OutputArchive& archive) const {
  archive.write("loss", c10::IValue(loss));
  write_tensors(archive, "weights", weights);
}

void BestCandidate::load(torch::serialize::InputArchive& archive) {
  c10::IValue saved;
  archive.read("loss", saved);
  *this = {.weights = read_tensors(archive, "weights"), .loss = saved.toDouble()};
}

}  // namespace detail

namespace optim {

SNES::SNES(const torch::nn::Module& module, const SNESOptions& options)
    : EstimatingSGD(detail::kSnesName, module.parameters(), /*options=*/1,
                    Estimator(module, detail::snes_options(options, module.parameters()))) {}

SNES::SNES(const torch::jit::Module& module, const SNESOptions& options)
    : EstimatingSGD(
          detail::kSnesName, detail::parameters_of(module), /*options=*/1,
          Estimator(module, detail::snes_options(options, detail::parameters_of(module)))) {}

SNES::SNES(const std::vector<at::Tensor>& parameters, const SNESOptions& options)
    : EstimatingSGD(detail::kSnesName, parameters, /*options=*/1,
                    Estimator(parameters, detail::snes_options(options, parameters))) {}

Estimate SNES::tell(const Candidates& candidates, const at::Tensor& losses) {
  zero_grad();
  Estimate estimate = estimator().tell(candidates, losses);
  best_.consider(candidates, losses);
  // NOLINTNEXTLINE(bugprone-parent-virtual-call): the override is what calls this.
  torch::optim::SGD::step();
  return estimate;
}

Estimate SNES::tell(const Candidates& candidates, const std::vector<double>& losses) {
  return tell(candidates, at::tensor(losses, at::kDouble));
}

std::vector<at::Tensor> SNES::sigma() const { return detail::snes_sigma(estimator()); }

void SNES::set_sigma(const std::vector<at::Tensor>& sigma) {
  detail::set_snes_sigma(estimator(), sigma);
}

void SNES::save(torch::serialize::OutputArchive& archive) const {
  EstimatingSGD::save(archive);
  write_nested(archive, "fwdgrad_best", best_);
}

void SNES::load(torch::serialize::InputArchive& archive) {
  EstimatingSGD::load(archive);
  torch::serialize::InputArchive nested;
  archive.read("fwdgrad_best", nested);
  best_.load(nested);
}

Estimate SNES::move_along(Estimator& estimator, const Objective& objective) {
  const Candidates candidates = estimator.ask();
  return tell(candidates, detail::snes_losses(candidates, objective, best().empty()));
}

}  // namespace optim
}  // namespace fwdgrad
