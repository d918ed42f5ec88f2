// Guided noise, noise with scales, and the parts of SNES that the package's optimiser calls.
#include <ATen/ops/scalar_tensor.h>

#include "fwdgrad/noise/guided.h"
#include "fwdgrad/noise/pgpe.h"
#include "fwdgrad/noise/snes.h"
#include "fwdgrad/optim/snes.h"
#include "fwdgrad/optim/steps.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"
#include "python/native/state.h"

namespace fwdgrad::python {
namespace {

/// Converts a number, a tensor, an array, or a list or tuple of those.
std::vector<at::Tensor> scales_from(const py::object& given) {
  const bool is_list = py::isinstance<py::list>(given) || py::isinstance<py::tuple>(given);
  std::vector<at::Tensor> scales;
  for (const auto scale : is_list ? py::tuple(given) : py::tuple(py::make_tuple(given))) {
    if (py::hasattr(scale, "__array__")) {
      scales.push_back(py::module_::import("torch").attr("as_tensor")(scale).cast<at::Tensor>());
    } else {
      TORCH_CHECK_TYPE(py::isinstance(scale, py::module_::import("numbers").attr("Real")),
                       "fwdgrad: a scale must be a number or a tensor, but is ", class_name(scale),
                       ".");
      scales.push_back(at::scalar_tensor(scale.cast<double>(), at::kDouble));
    }
  }
  return scales;
}

void bind_scaled_noises(py::module_& module) {
  py::class_<ScaledNoise, LearningNoise, py::smart_holder>(
      module, "ScaledNoise",
      "As noise=: Gaussian noise with a scale for each tensor or weight, which multiplies "
      "sigma.\n\n"
      "The estimate is divided by the squared scales, so its mean is still the gradient.",
      py::is_final())
      .def(py::init([](const py::object& scales) { return ScaledNoise(scales_from(scales)); }),
           py::arg("scales") = 1.0)
      .def_property(
          "scales", &ScaledNoise::scales,
          [](ScaledNoise& self, const py::object& scales) { self.set_scales(scales_from(scales)); },
          "Copies of the scales, which the estimator saves. Between steps, set it to a list with\n"
          "a number or a tensor for each trainable parameter, or to one for them all.");
  py::class_<SNESNoise, ScaledNoise, py::smart_holder>(
      module, "SNESNoise",
      "For ES, as noise=: scales that start at 1 and adapt as those of optim.SNES do.\n\n"
      "rate is the step size of their logarithms, or 0 for (3 + ln D) / (5 sqrt D). path_weight\n"
      "is as in optim.SNES. The estimate is a natural gradient, and so is biased.",
      py::is_final())
      .def(py::init([](double rate, double path_weight) {
             return SNESNoise({.rate = rate, .path_weight = path_weight});
           }),
           py::kw_only(), py::arg("rate") = SNESNoiseOptions{}.rate,
           py::arg("path_weight") = SNESNoiseOptions{}.path_weight);
  py::class_<PGPENoise, ScaledNoise, py::smart_holder>(
      module, "PGPENoise",
      "For ES, as noise=: scales that start at 1 and adapt as those of PGPE do.\n\n"
      "rate is their step size, and max_change the largest share by which one may change in a\n"
      "step. With Antithetic and CentredRanks this is PGPE. The estimate is biased.",
      py::is_final())
      .def(py::init([](double rate, double max_change) {
             return PGPENoise({.rate = rate, .max_change = max_change});
           }),
           py::kw_only(), py::arg("rate") = PGPENoiseOptions{}.rate,
           py::arg("max_change") = PGPENoiseOptions{}.max_change);
}

}  // namespace

void bind_black_boxes(py::module_& module) {
  bind_scaled_noises(module);
  py::class_<GuidedNoise, LearningNoise, py::smart_holder>(
      module, "GuidedNoise",
      "As noise=: what guide= stands for. It also takes surrogate gradients of your own.",
      py::is_final())
      .def(py::init<const Guide&, Distribution, int64_t>(), py::arg("guide"),
           py::arg("distribution") = Distribution::kGaussian, py::arg("rank") = 0)
      .def("add_surrogate", &GuidedNoise::add_surrogate, py::arg("gradient"),
           "Keeps gradient, [..., D], and forgets the oldest surrogate if there are too many.");

  using optim::SNESOptions;
  record<SNESOptions>(
      module, "SNESOptions", "The keywords of optim.SNES.",
      {field("population", &SNESOptions::population,
             "It is the number of candidates in a step, or 0 for 4 + floor(3 ln D). More help "
             "with a noisy loss, or one with many minima."),
       field("seed", &SNESOptions::seed, "It is an int that decides all candidates."),
       field("path_weight", &SNESOptions::path_weight,
             "It says how strongly all sigmas grow while successive steps agree, and shrink while "
             "they cancel, from 0 to 1. At 0 this is SNES as it was published. 1 is fastest on an "
             "exact loss, but may stall on a noisy one."),
       field("accept_noisy_loss", &SNESOptions::accept_noisy_loss,
             "It lets a closure go on whose state moves on at every call.")});
  module.def("snes_options", &detail::snes_options, "Returns the options of SNES's estimator.");
  module.def("snes_losses", &detail::snes_losses, ReleasesGil(), "Returns each candidate's loss.");
  module.def("snes_sigma", &detail::snes_sigma, "Returns each weight's sigma.");
  module.def(
      "set_snes_sigma",
      [](Estimator& estimator, const py::object& sigma) {
        detail::set_snes_sigma(estimator, scales_from(sigma));
      },
      "Sets each weight's sigma.");

  using detail::BestCandidate;
  py::class_<BestCandidate> best(module, "BestCandidate", "The best candidate so far.");
  best.def(py::init<>())
      .def_readonly("weights", &BestCandidate::weights, "A tensor for each parameter.")
      .def_readonly("loss", &BestCandidate::loss, "Its loss.")
      .def("consider", &BestCandidate::consider, ReleasesGil(), "Takes a better one.");
  add_state_dict(best);
}

}  // namespace fwdgrad::python
