#include "fwdgrad/joint/hyperparameters.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace fwdgrad {
namespace {

void check_hyperparameter(const Hyperparameter& given) {
  TORCH_CHECK_VALUE(!given.name.empty(), "fwdgrad::Hyperparameter: it must have a name.");
  const auto where = c10::str("fwdgrad::Hyperparameter \"", given.name, "\": ");
  TORCH_CHECK_VALUE(given.low <= given.high, where, "low must be at most high, but they are ",
                    given.low, " and ", given.high, ".");
  TORCH_CHECK_VALUE(given.scale == Scale::kLinear || (given.low > 0 && std::isfinite(given.high)),
                    where, "a log scale needs finite, positive bounds, but they are ", given.low,
                    " and ", given.high, ".");
  TORCH_CHECK_VALUE(
      std::isfinite(given.value) && given.value >= given.low && given.value <= given.high, where,
      "the value must be finite and from ", given.low, " to ", given.high, ", but is ", given.value,
      ".");
}

}  // namespace

Hyperparameters::Hyperparameters(std::vector<Hyperparameter> list)
    : list_(std::make_shared<std::vector<Hyperparameter>>(std::move(list))) {
  std::set<std::string_view> names;
  std::vector<double> coordinates;
  for (const auto& given : *list_) {
    check_hyperparameter(given);
    TORCH_CHECK_VALUE(names.insert(given.name).second,
                      "fwdgrad::Hyperparameters: names must differ, but two are \"", given.name,
                      "\".");
    coordinates.push_back(detail::coordinate_of(given, given.value));
  }
  coordinates_ = at::tensor(coordinates, at::kDouble);
  publish();
}

double Hyperparameters::operator[](std::string_view name) const {
  const auto found = std::ranges::find(*list_, name, &Hyperparameter::name);
  TORCH_CHECK_VALUE(found != list_->end(), "fwdgrad::Hyperparameters: none is named \"", name,
                    "\".");
  return found->value;
}

void Hyperparameters::publish() const {
  const auto* coordinate = coordinates_.const_data_ptr<double>();
  for (auto& each : *list_) {
    const double value = each.scale == Scale::kLog ? std::exp(*coordinate) : *coordinate;
    each.value = std::clamp(value, each.low, each.high);
    if (each.apply) {
      each.apply(each.value);
    }
    ++coordinate;
  }
}

double detail::coordinate_of(const Hyperparameter& hyperparameter, double value) {
  return hyperparameter.scale == Scale::kLog ? std::log(value) : value;
}

}  // namespace fwdgrad
