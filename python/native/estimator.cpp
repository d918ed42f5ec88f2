// The estimator and its results. The package's own Estimator wraps the one here.
#include "fwdgrad/estimator/estimator.h"

#include <torch/csrc/jit/api/module.h>

#include "fwdgrad/optim/steps.h"
#include "fwdgrad/run/row_run.h"
#include "fwdgrad/trace/script.h"
#include "python/native/attributes.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/errors.h"
#include "python/native/held_attribute.h"
#include "python/native/record.h"
#include "python/native/state.h"

namespace fwdgrad::python {
namespace {

using detail::Model;

/// `module` is a weak reference, since Python could not free a module that held its own estimator.
std::shared_ptr<Model> python_model(const std::vector<std::pair<std::string, at::Tensor>>& named,
                                    const std::optional<py::weakref>& module,
                                    const std::optional<torch::jit::Module>& script,
                                    std::function<void(const std::string&)> warn) {
  auto model = script ? detail::model_of(*script) : std::make_shared<Model>();
  for (const auto& [name, parameter] : named) {
    model->name(parameter, name);
  }
  model->is_list = !module;
  model->warn = std::move(warn);
  model->collect_garbage = [] {
    const py::gil_scoped_acquire gil;
    PyGC_Collect();
  };
  if (!script) {
    model->note_attributes = [reference = shared(module)] {
      const py::gil_scoped_acquire gil;
      return *reference ? attribute_restorer((**reference)()) : called_modules_restorer();
    };
  }
  return model;
}

std::string summary_of(const Estimate& estimate) {
  py::dict shown;
  shown["loss"] = estimate.loss;
  shown["slopes"] = estimate.slopes.sizes().vec();
  shown["backend"] = estimate.backend;
  shown["notes"] =
      c10::str(estimate.sigma > 0 ? c10::str(", sigma ", estimate.sigma) : "",
               estimate.looped() ? ", looped" : "", estimate.per_example ? ", per example" : "",
               estimate.failures() > 0 ? ", with failures" : "");
  return py::str(
             "<Estimate: loss {loss!r}, slopes of shape {slopes}, "
             "{backend} backend{notes}>")
      .attr("format")(**shown)
      .cast<std::string>();
}

void bind_estimate(py::module_& module) {
  const Field loop_reason{
      .name = "loop_reason",
      .doc = "It says why members were evaluated one at a time, and is empty if they were not.",
      .get = [](py::handle self) {
        return py::str(in_python(self.cast<const Estimate&>().loop_reason));
      }};
  auto type = record<Estimate>(
      module, "Estimate",
      "A gradient estimate, with what was measured on the way. Its tensors have no autograd\n"
      "history, and ... stands for the dimensions of any independent problems.",
      {read_only("gradients", &Estimate::gradients,
                 "There is a tensor for each trainable parameter, in order."),
       read_only("loss", &Estimate::loss,
                 "It is [...]. Antithetic and Plain give the mean of the perturbed losses."),
       read_only("slopes", &Estimate::slopes, "They are those along each direction: [..., S]."),
       read_only("guess", &Estimate::guess, "It is the guess that was used, [..., D], or None."),
       read_only("guess_slope", &Estimate::guess_slope,
                 "It is the slope along the guess scaled to the length sqrt(D), or None."),
       read_only("curvature", &Estimate::curvature,
                 "For BestStepAlongGuess, it is the curvature along the guess."),
       read_only("backend", &Estimate::backend, "It is the backend that ran."),
       read_only("reduced_draw", &Estimate::reduced_draw,
                 "It says whether any parameter took the reduced draw."),
       read_only("dense_reasons", &Estimate::dense_reasons,
                 "For each of gradients, it says why that parameter's noise was drawn at its full "
                 "size, or is an empty string if it was not."),
       loop_reason,
       read_only(
           "per_example", &Estimate::per_example,
           "It says whether activations were perturbed with a slope for each example or token."),
       read_only("shared_slope_reason", &Estimate::shared_slope_reason,
                 "It says why examples with perturbed activations share one slope, if they do."),
       read_only("coefficients", &Estimate::coefficients,
                 "They are what the rule made of the slopes. They may be None for MeanOfSlopes."),
       read_only("unreached", &Estimate::unreached,
                 "It lists the places in gradients of the parameters that got no .grad, because "
                 "the loss does not read them."),
       read_only("sigma", &Estimate::sigma,
                 "It is the step's sigma, whether that was given or measured, or 0 for Dual."),
       read_only("with_weight_noise", &Estimate::with_weight_noise,
                 "With perturbed activations, it lists the places in gradients of the parameters "
                 "that took noise on their values.")});
  type.def_property_readonly("looped", &Estimate::looped,
                             "Whether the members were evaluated one at a time.")
      .def("dense", &Estimate::dense, "Returns the gradients as one vector: [..., D].")
      .def("failures", &Estimate::failures, "Returns how many slopes are not finite.")
      .def("zero_slopes", &Estimate::zero_slopes,
           "Returns how many slopes are exactly zero, as when sigma is too small for the dtype.")
      .def("unresolved", &Estimate::unresolved,
           "Returns the places of the parameters whose dtype is too coarse for sigma.");
  type.attr("__repr__") = py::cpp_function(&summary_of, py::is_method(type));
}

/// The context manager behind `Candidates.by_rows`.
struct RowsContext {
  Candidates candidates;
  std::vector<int64_t> members;
  std::vector<at::Tensor> exempted{};
  std::shared_ptr<detail::RowRun> run{};
};

void bind_candidates(py::module_& module) {
  py::class_<RowsContext>(module, "Rows", "Runs each row of a batch as a candidate of its own.")
      .def(py::init<Candidates, std::vector<int64_t>>())
      .def("__enter__",
           [](RowsContext& self) { self.run = self.candidates.open_rows(self.members); })
      .def(
          "exempt",
          [](RowsContext& self, const at::Tensor& tensor) {
            self.run->exempt(self.exempted.emplace_back(tensor));
          },
          "Says that a tensor belongs to the model, and so is not the batch.")
      .def("__exit__", [](RowsContext& self, const py::args& exception) {
        const auto run = std::exchange(self.run, nullptr);
        if (run && exception[0].is_none()) {
          run->finish();
        }
      });
  py::class_<Candidates>(module, "Candidates", "The weights that Estimator.ask returns.")
      .def("size", &Candidates::size, "Returns their number.")
      .def("at", &Candidates::operator[], ReleasesGil(), "Returns one.")
      .def("stacked", &Candidates::stacked, ReleasesGil(), "Returns all, for each parameter.")
      .def("dense", &Candidates::dense, ReleasesGil(), "Returns all.")
      .def(
          "evaluate",
          [](const Candidates& self, int64_t index, const Objective& loss) {
            return self.evaluate(index, [&] { return loss().item<double>(); });
          },
          ReleasesGil(), "Returns the loss while the parameters hold one.");
}

void make_lean(Estimator& estimator,
               const std::vector<std::tuple<at::Tensor, double, double>>& listed) {
  detail::LeanRates rates;
  for (const auto& [parameter, rate, weight_decay] : listed) {
    rates[parameter.unsafeGetTensorImpl()] = {.rate = rate, .weight_decay = weight_decay};
  }
  estimator.make_lean(std::move(rates));
}

}  // namespace

void bind_estimator(py::module_& module) {
  bind_estimate(module);
  bind_candidates(module);
  py::class_<Model, py::smart_holder>(module, "Model", "What an estimator knows of its module.")
      .def(py::init(&python_model))
      .def_readwrite("buffers", &Model::buffers, "The module's buffers.")
      .def_readwrite("mode", &Model::mode, "Stands for its flags `training`, and its hooks.");

  py::class_<HeldAttribute>(module, "HeldAttribute", "Sets an attribute inside a with block.")
      .def(py::init<py::object, const std::string&, py::object>())
      .def("__enter__", &HeldAttribute::enter)
      .def("__exit__", &HeldAttribute::leave);

  py::class_<Estimator> type(module, "Estimator", "The estimator that fwdgrad.Estimator wraps.");
  type.def(py::init([](std::shared_ptr<Model> model, const std::vector<at::Tensor>& parameters,
                       const EstimatorOptions& options) {
        return Estimator(std::move(model), parameters, options);
      }))
      .def("estimate", &Estimator::estimate, ReleasesGil(), "Estimates the gradient.")
      .def("backward", &Estimator::backward, ReleasesGil(), "Also adds it to each .grad.")
      .def("ask", &Estimator::ask, ReleasesGil(), "Returns this step's candidates.")
      .def("tell", py::overload_cast<const Candidates&, const at::Tensor&>(&Estimator::tell),
           ReleasesGil(), "Takes their losses.")
      .def("directions", &Estimator::directions, ReleasesGil(), "Returns the next directions.")
      .def("make_lean", &make_lean, "Makes its steps those of LeanES, with these rates.")
      .def_property("step", &Estimator::step, &Estimator::set_step, "The number of estimates.")
      .def_property("sigma", &Estimator::sigma, &Estimator::set_sigma, "The probe's sigma.")
      .def_property_readonly("options", &Estimator::options, "Its options.");
  add_state_dict(type);
  module.def("lean_es_options", &detail::lean_es_options, "Completes options for LeanES.");
  module.def("bfg_options", &detail::bfg_options, "Checks options for BFG.");
}

}  // namespace fwdgrad::python
