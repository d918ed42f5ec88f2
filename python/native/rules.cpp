// The library's rules, and rules that are written in Python.
#include "fwdgrad/rules/best_pairs.h"
#include "fwdgrad/rules/nes_utilities.h"
#include "fwdgrad/rules/standardised_losses.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

class PythonRule : public CoefficientRule, public py::trampoline_self_life_support {
 public:
  [[nodiscard]] at::Tensor coefficients(const Readings& readings) const override {
    return Overrides<CoefficientRule>(this).required<at::Tensor>("coefficients", "a tensor",
                                                                 readings);
  }

  [[nodiscard]] RuleTraits traits() const override {
    return Overrides<CoefficientRule>(this)
        .optional<RuleTraits>("traits", "fwdgrad.RuleTraits")
        .value_or(RuleTraits{});
  }

  [[nodiscard]] std::string name() const override {
    const Overrides<CoefficientRule> python(this);
    return python.optional<std::string>("name", "a string").value_or(python.class_name());
  }
};

void bind_readings(py::module_& module) {
  py::class_<Readings>(module, "Readings",
                       "What was measured along one step's directions, on all ranks.\n\n"
                       "A member that failed has values that are not finite. Do not change the\n"
                       "tensors in place.",
                       py::is_final())
      .def_property_readonly("loss", &Readings::loss,
                             "f(x), or the perturbed losses' mean if the probe never finds f(x).")
      .def_property_readonly("slopes", &Readings::slopes,
                             "The slope along each direction: [..., S].")
      .def_property_readonly("losses", &Readings::losses,
                             "The perturbed losses: [..., K, S], where K is 2 for Antithetic and\n"
                             "otherwise 1. Dual has none.")
      .def_property_readonly("directions", &Readings::directions, "The step's Directions.")
      .def_property_readonly("curvature", &Readings::curvature,
                             "The Gauss-Newton matrix, [S, S], if the rule's traits ask for it.")
      .def("slopes_of", &Readings::slopes_of, py::arg("values"),
           "Returns the slopes that these values would give in place of the perturbed losses.")
      .def("gram", &Readings::gram, ReleasesGil(), "Returns E E^T in float64: [..., S, S].")
      .def("inverse_gram", &Readings::inverse_gram, ReleasesGil(),
           "Returns the pseudo-inverse of that, over the members that did not fail.")
      .def("__repr__", [](const Readings& self) {
        return c10::str("Readings(loss=", py::repr(py::cast(self.loss())),
                        ", slopes=", py::repr(py::cast(self.slopes())), ")");
      });
}

}  // namespace

void bind_rules(py::module_& module) {
  bind_readings(module);
  record<MeanOfSlopes>(module, "MeanOfSlopes", "Weighs each direction by its slope over S.");
  record<CentredRanks>(module, "CentredRanks",
                       "For ES: replaces each loss by its centred rank, so that outliers do no\n"
                       "harm. It is biased, and its length does not shrink with the gradient.");
  record<Projection>(module, "Projection",
                     "The gradient's projection on the span of the directions, times D / S.");
  record<GaussNewton>(
      module, "GaussNewton",
      "SOFO: a Gauss-Newton step within the span of the directions. It is no estimate of the\n"
      "gradient, and needs an Objective that shows its outputs.",
      {field("damping", &GaussNewton::damping,
             "It is a number, as a share of the largest curvature.")});
  module.def("centred_ranks", &centred_ranks, py::arg("losses"),
             "Maps the losses in the last dimension to their ranks, from -1/2 to 1/2.");
  module.def("nes_utilities", &nes_utilities, py::arg("losses"),
             "Maps the losses in the last dimension to NES's utilities, which sum to zero. The\n"
             "lowest loss has the highest, and those of the worse half are equal.");

  record<RuleTraits>(
      module, "RuleTraits", "What a rule promises and needs. It is always safe to promise nothing.",
      {field("unbiased", &RuleTraits::unbiased,
             "It says whether, with unbiased noise, the estimate's mean is the gradient."),
       field("linear", &RuleTraits::linear,
             "It says whether the coefficients are a linear function of the slopes alone."),
       field("averages", &RuleTraits::averages,
             "It says whether they are the slopes over the number of finite ones."),
       field("projects", &RuleTraits::projects, "It says whether the rule is that of Projection."),
       field("min_losses", &RuleTraits::min_losses,
             "It is the fewest perturbed losses that will do. Any above 0 rules out Dual."),
       field("needs_exact_slopes", &RuleTraits::needs_exact_slopes,
             "It says whether each slope must be that of the whole loss."),
       field("needs_curvature", &RuleTraits::needs_curvature,
             "It says whether the rule reads Readings.curvature.")});
  py::class_<CoefficientRule, PythonRule, py::smart_holder>(
      module, "CoefficientRule",
      "Derive from this, and pass one as rule=, to weigh the directions your own way.")
      .def(py::init_alias<>())
      .def(
          "coefficients", &CoefficientRule::coefficients, py::arg("readings"),
          "Returns a weight for each direction, in the shape of the slopes. You must define it.\n\n"
          "It must depend on the readings alone. A value that is not finite counts as zero.")
      .def("traits", &CoefficientRule::traits,
           "Returns its RuleTraits. By default it promises nothing.")
      .def("name", &CoefficientRule::name, "Stands in errors. It is the class's by default.");
  py::class_<StandardisedLosses, CoefficientRule, py::smart_holder>(
      module, "StandardisedLosses",
      "For ES, as rule=: divides each difference of losses by the standard deviation\n"
      "of all. With OneSided that is FZOO's rule. It is biased, and ignores the scale of the loss.",
      py::is_final())
      .def(py::init<>());
  py::class_<NESUtilities, CoefficientRule, py::smart_holder>(
      module, "NESUtilities",
      "For ES, as rule=: replaces each loss by minus its nes_utilities. It is biased.",
      py::is_final())
      .def(py::init<>());
  py::class_<BestPairs, CoefficientRule, py::smart_holder>(
      module, "BestPairs",
      "For Antithetic, as rule=: the rule of augmented random search. It keeps the\n"
      "pairs whose better loss is lowest, and divides their differences by their number and by\n"
      "the standard deviation of their losses. It is biased, and ignores the scale of the loss.",
      py::is_final())
      .def(py::init<int64_t>(), py::arg("kept"));
}

}  // namespace fwdgrad::python
