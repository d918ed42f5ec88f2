// diagnose, check and spherical_trial, and their results.
#include <sstream>

#include "fwdgrad/diagnostics/check.h"
#include "fwdgrad/diagnostics/diagnose.h"
#include "fwdgrad/diagnostics/spherical_trial.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

/// Makes `print` write a result as C++ does.
template <typename Result>
py::class_<Result> printable(py::class_<Result> type) {
  return type.def("__str__", [](const Result& self) {
    std::ostringstream text;
    text << self;
    return py::str(text.str()).attr("rstrip")();
  });
}

void bind_diagnose(py::module_& module) {
  printable(record<Diagnosis>(
      module, "Diagnosis", "How estimates h compare with the gradient g. print shows a table.",
      {field("gradient_norm", &Diagnosis::gradient_norm, "It is |g|."),
       field("gain", &Diagnosis::gain, "It is E[h.g] / |g|^2, which is 1 if h is unbiased."),
       field("squared_bias", &Diagnosis::squared_bias,
             "It is |E h - g|^2 / |g|^2, which scatters about 0 if h is unbiased."),
       field("variance", &Diagnosis::variance, "It is E|h - E h|^2 / |g|^2."),
       field("cosine", &Diagnosis::cosine, "It is the mean cosine of the angle from h to g."),
       field("predicted_variance", &Diagnosis::predicted_variance,
             "It is the variance by theory, or None.")}));
  module.def(
      "diagnose",
      [](const Estimator& estimator, const Objective& objective, int64_t samples) {
        return diagnose(estimator, objective, {.samples = samples});
      },
      ReleasesGil(), "Diagnoses an estimator.");
  module.def(
      "diagnose_function",
      [](const py::function& estimate, const std::vector<at::Tensor>& parameters,
         const Objective& objective, int64_t samples) {
        const auto sample = [&]() -> EstimatedGradient {
          const py::gil_scoped_acquire gil;
          return std::visit([](const auto& form) { return EstimatedGradient(form); },
                            returned<std::variant<at::Tensor, Estimate, std::vector<at::Tensor>>>(
                                estimate(), "fwdgrad.diagnose: the function",
                                "an Estimate, a tensor or a list of tensors"));
        };
        return diagnose(sample, parameters, objective, {.samples = samples});
      },
      ReleasesGil(), "Diagnoses a function.");
}

void bind_check(py::module_& module) {
  record<CheckedParameter>(
      module, "CheckedParameter", "How one parameter's slopes compare with backprop's.",
      {field("name", &CheckedParameter::name, "It is its name in the module."),
       field("gradient_norm", &CheckedParameter::gradient_norm,
             "It is the length of backprop's gradient in it."),
       field("error", &CheckedParameter::error,
             "It is the slopes' root mean square difference, relative to that length."),
       field("agrees", &CheckedParameter::agrees,
             "It says whether that is within tolerance, and the parameter is not flat."),
       field("is_flat", &CheckedParameter::is_flat,
             "It says whether every slope is zero although the loss depends on the parameter.")});
  printable(record<CheckReport>(module, "CheckReport",
                                "What check found. print shows the parameters that disagree.",
                                {field("parameters", &CheckReport::parameters,
                                       "There is a CheckedParameter for each trainable one.")}))
      .def_property_readonly("agrees", &CheckReport::agrees, "Whether all parameters agree.")
      .def_property_readonly("disagreeing", &CheckReport::disagreeing,
                             "The names of those that do not.")
      .def("__bool__", &CheckReport::agrees);
  module.def(
      "check",
      [](const Estimator& estimator, const Objective& objective, int64_t directions,
         std::optional<double> tolerance) {
        return check(estimator, objective, {.directions = directions, .tolerance = tolerance});
      },
      ReleasesGil(), "Compares an estimator's slopes with backprop's.");
}

void bind_spherical_trial(py::module_& module) {
  using Result = SphericalTrialResult;
  printable(record<Result>(
      module, "SphericalTrialResult", "What spherical_trial found. print shows a table.",
      {field("squared_bias", &Result::squared_bias, "It is |E h - g|^2 / |g|^2."),
       field("variance_constant", &Result::variance_constant, "It is E|h - E h|^2 / |g|^2."),
       field("best_learning_rate", &Result::best_learning_rate, "It is 0 if h is not downhill."),
       field("best_rate", &Result::best_rate, "It is the factor on the loss per step there."),
       field("plain_variance_constant", &Result::plain_variance_constant,
             "It is plain FG's exact value."),
       field("plain_best", &Result::plain_best, "It is plain FG's exact Optimum.")}));

  using Options = SphericalTrialOptions;
  record<Options>(
      module, "SphericalTrialOptions", "The keywords of spherical_trial.",
      {field("dimension", &Options::dimension, "It is D, an int."),
       field("population", &Options::population,
             "It is that of the plain FG to compare with, an int. Choose it for equal cost."),
       field("samples", &Options::samples, "It counts the calls of the estimator, at least 10."),
       field("seed", &Options::seed, "It is an int that decides x.")});
  module.def(
      "spherical_trial",
      [](const py::function& estimator, const py::kwargs& keywords) {
        const auto options = options_from<Options>(keywords);
        const Working working;
        const auto sample = [&](const at::Tensor& x, const Objective& loss) {
          const Loan<at::Tensor> loan(loss, "a trial's loss is valid only during its call.");
          const py::gil_scoped_acquire gil;
          return returned<at::Tensor>(estimator(x, Objective(loan.function())),
                                      "fwdgrad.spherical_trial: the estimator", "a tensor");
        };
        return spherical_trial(sample, options);
      },
      py::arg("estimator"),
      with_keywords<Options>(
          "Measures any estimator's bias, variance and best rate on y = |x|^2 / 2.\n\n"
          "estimator(x, loss) returns an estimate of the gradient of loss() at x, a float64\n"
          "vector, with fresh noise each time. It must leave x as it found it.")
          .c_str());
}

}  // namespace

void bind_diagnostics(py::module_& module) {
  record<Measured>(module, "Measured", "A statistic with its uncertainty.",
                   {field("value", &Measured::value, "It is a number."),
                    field("standard_error", &Measured::standard_error, "It is by the jackknife.")});
  bind_diagnose(module);
  bind_check(module);
  bind_spherical_trial(module);
}

}  // namespace fwdgrad::python
