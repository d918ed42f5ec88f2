// The convergence theory.
#include "fwdgrad/theory/theory.h"

#include "python/native/bindings.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

using namespace theory;

constexpr const char* kDistributionDoc =
    "It is 'gaussian', 'rademacher', 'sphere' or 'orthogonal'.";
constexpr const char* kMethodDoc =
    "It is 'backprop', 'forward_gradient', 'momentum', 'bootstrapped_control', 'bias_control', "
    "'synthetic_control', 'synthetic' or 'biased'.";
constexpr const char* kBetaDoc = "It is the weight of the new term in m, above 0 and at most 1.";

/// Binds a class whose constructor takes `Options`, with what all three classes of theory share.
template <typename Theory, typename Options>
py::class_<Theory> theory_class(py::module_& module, const char* name, const char* doc) {
  return py::class_<Theory>(module, name, with_keywords<Options>(doc).c_str())
      .def(py::init(
          [](const py::kwargs& keywords) { return Theory(options_from<Options>(keywords)); }))
      .def("rate", &Theory::rate, py::arg("learning_rate"),
           "Returns rho, the factor on the expected loss per step. Below 1, that converges.")
      .def("best", &Theory::best, "Returns the Optimum: the lowest rho, and its learning rate.");
}

/// Adds what the two classes for quadratics share.
template <typename Theory>
py::class_<Theory> with_exact_rate(py::class_<Theory> type) {
  return type
      .def("gap", &Theory::gap, py::arg("learning_rate"),
           "Returns 1 - rho, to full precision even where rho rounds to 1.")
      .def("stability_limit", &Theory::stability_limit,
           "Returns the learning rate under which rho is below 1.");
}

void bind_variance(py::module_& module) {
  record<Sampling>(module, "Sampling", "S directions in D dimensions.",
                   {field("distribution", &Sampling::distribution, kDistributionDoc),
                    field("dimension", &Sampling::dimension, "It is D, an int."),
                    field("population", &Sampling::population, "It is S, an int.")});
  record<FourthMoments>(module, "FourthMoments",
                        "For symmetric M, E[P M P] = M + u tr(M) I + v M - w diag(M).",
                        {field("u", &FourthMoments::u, "It multiplies the trace."),
                         field("v", &FourthMoments::v, "It multiplies the matrix."),
                         field("w", &FourthMoments::w, "It multiplies the diagonal.")});
  module.def(
      "fourth_moments",
      [](const py::kwargs& keywords) { return fourth_moments(options_from<Sampling>(keywords)); },
      with_keywords<Sampling>("Returns the FourthMoments of the directions.").c_str());
  module.def(
      "variance_constant",
      [](std::optional<int64_t> intrinsic_dimension, const py::kwargs& keywords) {
        return variance_constant(options_from<Sampling>(keywords), intrinsic_dimension);
      },
      py::kw_only(), py::arg("intrinsic_dimension") = py::none(),
      with_keywords<Sampling>("Returns c, for which FG's variance is c |g|^2. With an\n"
                              "intrinsic_dimension, only that many coordinates count.")
          .c_str());
}

void bind_spherical(py::module_& module) {
  module.def("is_random", &is_random, py::arg("method"),
             "Returns whether the method draws directions, so that the variance constant matters.");
  module.def("uses_beta", &uses_beta, py::arg("method"),
             "Returns whether the method's rate depends on beta.");
  record<SphericalOptions>(module, "SphericalOptions", "The keywords of Spherical.",
                           {field("method", &SphericalOptions::method, kMethodDoc),
                            field("variance", &SphericalOptions::variance,
                                  "It is c, from variance_constant. Every random method needs it."),
                            field("beta", &SphericalOptions::beta, kBetaDoc)});
  with_exact_rate(theory_class<Spherical, SphericalOptions>(
                      module, "Spherical", "One method's exact convergence on y = |x|^2 / 2."))
      .def("expected_loss_ratio", &Spherical::expected_loss_ratio, py::arg("learning_rate"),
           py::arg("steps"), "Returns E[y] / y_0 after this many steps, transient included.")
      .def("steps_to_reach", &Spherical::steps_to_reach, py::arg("learning_rate"),
           py::arg("target"),
           "Returns the steps from which E[y] / y_0 stays at or below target, or None if never.");

  record<RateGoal>(
      module, "RateGoal", "The keywords of population_needed.",
      {field("rate", &RateGoal::rate, "It is the wanted rho, from 0 to below 1."),
       field("method", &RateGoal::method, kMethodDoc), field("beta", &RateGoal::beta, kBetaDoc),
       field("distribution", &RateGoal::distribution, kDistributionDoc),
       field("dimension", &RateGoal::dimension, "It is D, an int."),
       field("intrinsic_dimension", &RateGoal::intrinsic_dimension,
             "It is an int, as for variance_constant, or None.")});
  module.def(
      "population_needed",
      [](const py::kwargs& goal) { return population_needed(options_from<RateGoal>(goal)); },
      with_keywords<RateGoal>("Returns the smallest population that reaches a rate, or None.")
          .c_str());
}

}  // namespace

void bind_theory(py::module_& module) {
  record<Optimum>(module, "Optimum", "Where a method converges fastest.",
                  {field("learning_rate", &Optimum::learning_rate, "It is the best one."),
                   field("rate", &Optimum::rate, "It is the factor on the loss per step there.")});
  bind_variance(module);
  bind_spherical(module);

  record<DiagonalOptions>(module, "DiagonalOptions", "The keywords of Diagonal.",
                          {field("eigenvalues", &DiagonalOptions::eigenvalues,
                                 "They are a list of numbers, of which none is negative."),
                           field("distribution", &DiagonalOptions::distribution, kDistributionDoc),
                           field("population", &DiagonalOptions::population, "It is S, an int.")});
  with_exact_rate(theory_class<Diagonal, DiagonalOptions>(
                      module, "Diagonal", "FG's exact convergence on y = sum lambda x^2 / 2."))
      .def(
          "expected_loss",
          [](const Diagonal& self, double learning_rate, int64_t steps,
             const std::vector<double>& start) {
            return self.expected_loss(learning_rate, steps, start);
          },
          py::arg("learning_rate"), py::arg("steps"), py::arg("start"),
          "Returns E[y] after this many steps from start.");

  record<PlOptions>(
      module, "PlOptions", "The keywords of PlBound.",
      {field("smoothness", &PlOptions::smoothness, "It is L, a number."),
       field("mu", &PlOptions::mu, "It is positive, and at most L."),
       field("variance", &PlOptions::variance, "It is c, or 0 for exact gradients.")});
  theory_class<PlBound, PlOptions>(
      module, "PlBound",
      "A bound for FG on any L-smooth loss that meets the Polyak-Lojasiewicz inequality.")
      .def("limit", &PlBound::limit, "Returns the largest learning rate that the bound covers.");
}

}  // namespace fwdgrad::python
