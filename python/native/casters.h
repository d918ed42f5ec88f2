// How values pass between the languages. Tensors, dtypes and devices use PyTorch's own conversions,
// and each enum is a lower-case string.
#pragma once

#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "fwdgrad/core/activation.h"
#include "fwdgrad/estimator/options.h"
#include "fwdgrad/guesses/learned.h"
#include "fwdgrad/guesses/learned_synthetic.h"
#include "fwdgrad/joint/accelerated.h"
#include "fwdgrad/joint/look_ahead.h"
#include "fwdgrad/rules/built_in.h"
#include "fwdgrad/theory/spherical.h"
#include "fwdgrad/unrolled/persistent_es.h"

namespace fwdgrad::python {

// Each returns the names of an enum's values, in their order.
constexpr auto choices(Activation /*any*/) { return std::array{"relu", "elu", "tanh", "gelu"}; }
constexpr auto choices(Backend /*any*/) {
  return std::array{"auto", "fused", "torch", "simulated"};
}
constexpr auto choices(Distribution /*any*/) {
  return std::array{"gaussian", "rademacher", "sphere", "orthogonal"};
}
constexpr auto choices(Exchange /*any*/) { return std::array{"sums", "slopes"}; }
constexpr auto choices(LearnedForm /*any*/) {
  return std::array{"diagonal", "bias", "diagonal_and_bias", "dense"};
}
constexpr auto choices(Perturb /*any*/) {
  return std::array{"weights", "activations", "range", "transpose"};
}
constexpr auto choices(Scale /*any*/) { return std::array{"linear", "log"}; }
constexpr auto choices(SyntheticFeatures /*any*/) {
  return std::array{"output_error", "activations"};
}
constexpr auto choices(UnrollVariant /*any*/) {
  return std::array{"noise_reuse", "persistent", "truncated"};
}
constexpr auto choices(optim::LookAheadMove /*any*/) {
  return std::array{"warm_up", "train", "tune"};
}
constexpr auto choices(optim::VarianceBound /*any*/) { return std::array{"safe", "tight"}; }
constexpr auto choices(theory::Method /*any*/) {
  return std::array{"backprop",     "forward_gradient",  "momentum",  "bootstrapped_control",
                    "bias_control", "synthetic_control", "synthetic", "biased"};
}

template <typename Enum>
concept NamedEnum = requires(Enum value) { fwdgrad::python::choices(value); };

}  // namespace fwdgrad::python

/// A rule is one of the four records, or else a CoefficientRule.
template <>
struct pybind11::detail::type_caster<fwdgrad::Rule> {
  using Records = std::variant<fwdgrad::MeanOfSlopes, fwdgrad::CentredRanks, fwdgrad::Projection,
                               fwdgrad::GaussNewton>;

  static constexpr auto name = const_name("Rule");  // NOLINT(readability-identifier-naming)
  template <typename>
  using cast_op_type = fwdgrad::Rule;

  bool load(handle source, bool /*convert*/) {
    const auto as_rule = [](const auto& record) { return fwdgrad::Rule(record); };
    value = isinstance<fwdgrad::CoefficientRule>(source)
                ? fwdgrad::Rule(source.cast<std::shared_ptr<const fwdgrad::CoefficientRule>>())
                : std::visit(as_rule, source.cast<Records>());
    return true;
  }

  static handle cast(const fwdgrad::Rule& rule, return_value_policy /*policy*/, handle /*parent*/) {
    object found;
    const auto try_records = [&]<typename... Record>(std::variant<Record...>* /*types*/) {
      ((found = rule.target<Record>() ? pybind11::cast(Record(*rule.target<Record>())) : found),
       ...);
    };
    try_records(static_cast<Records*>(nullptr));
    return (found ? found : pybind11::cast(rule.operator->())).release();
  }

  operator fwdgrad::Rule() const { return value; }

  fwdgrad::Rule value = fwdgrad::MeanOfSlopes{};
};

template <fwdgrad::python::NamedEnum Enum>
struct pybind11::detail::type_caster_enum_type_enabled<Enum, void> : std::false_type {};

template <fwdgrad::python::NamedEnum Enum>
struct pybind11::detail::type_caster<Enum, void> {
  PYBIND11_TYPE_CASTER(Enum, const_name("str"));

  static constexpr auto kNames = fwdgrad::python::choices(Enum{});

  bool load(handle source, bool /*convert*/) {
    const auto given = isinstance<str>(source) ? source.cast<std::string>() : "";
    const auto found = std::ranges::find(kNames, given);
    if (found == kNames.end()) {
      throw value_error(
          c10::str(repr(source), " is not one of '", c10::Join("', '", kNames), "'."));
    }
    value = static_cast<Enum>(found - kNames.begin());
    return true;
  }

  static handle cast(Enum source, return_value_policy /*policy*/, handle /*parent*/) {
    return str(kNames.at(static_cast<size_t>(source))).release();
  }
};
