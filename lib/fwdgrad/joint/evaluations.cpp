#include "fwdgrad/joint/evaluations.h"

#include <ATen/core/grad_mode.h>
#include <torch/serialize/archive.h>

#include <cmath>

#include "fwdgrad/kernels/noise.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {
namespace {

Key iteration_key(const Tally& tally) {
  return Key{tally.seed}.fold(Purpose::kSearch).fold(tally.iterations);
}

}  // namespace

double loss_number(const at::Tensor& loss) {
  TORCH_CHECK_VALUE(loss.defined(), "fwdgrad::optim: the loss is an undefined tensor.");
  TORCH_CHECK_VALUE(loss.numel() == 1, "fwdgrad::optim: the loss must be a scalar, but has shape ",
                    loss.sizes(), ". Take its mean or its sum.");
  const auto value = loss.item<double>();
  return std::isfinite(value) ? value : kFailedLoss;
}

double Tally::value_of(const Objective& objective) {
  const at::NoGradGuard no_graph;
  const double value = loss_number(objective());
  ++evaluations.values;
  evaluations.failures += value == kFailedLoss ? 1 : 0;
  return value;
}

bool Tally::toss(double probability) const {
  return static_cast<double>(iteration_key(*this).fold(0).value >> 11) * 0x1p-53 < probability;
}

void Tally::draw_normals(uint32_t index, std::span<float> out) const {
  fill_noise({.key = iteration_key(*this).value, .member = index}, out);
}

uint64_t Tally::seed_number(uint64_t index) const {
  return iteration_key(*this).fold(1 + index).value;
}

void Tally::save(torch::serialize::OutputArchive& archive) const {
  archive.write("seed", c10::IValue(static_cast<int64_t>(seed)));
  archive.write("iterations", c10::IValue(iterations));
  archive.write("values", c10::IValue(evaluations.values));
  archive.write("gradients", c10::IValue(evaluations.gradients));
  archive.write("failures", c10::IValue(evaluations.failures));
}

void Tally::load(torch::serialize::InputArchive& archive) {
  const auto number = [&](const char* key) {
    c10::IValue value;
    archive.read(key, value);
    return value.toInt();
  };
  *this = {.seed = static_cast<uint64_t>(number("seed")),
           .iterations = number("iterations"),
           .evaluations = {.values = number("values"),
                           .gradients = number("gradients"),
                           .failures = number("failures")}};
}

void check_positive(std::string_view name, const char* option, double value) {
  TORCH_CHECK_VALUE(std::isfinite(value) && value > 0, name, ": ", option,
                    " must be finite and positive, but is ", value, ".");
}

void check_train_probability(std::string_view name, double probability) {
  TORCH_CHECK_VALUE(probability > 0 && probability < 1, name,
                    ": train_probability must be above 0 and below 1, but is ", probability, ".");
}

}  // namespace fwdgrad::detail
