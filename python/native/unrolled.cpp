// Persistent ES. The package's own PersistentES wraps the one here.
#include "fwdgrad/trace/model.h"
#include "fwdgrad/unrolled/persistent_es.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/state.h"

namespace fwdgrad::python {
namespace {

/// `function` takes a list of tensors, and returns a pair of such a list and a loss.
Unroll unroll_of(const py::function& function) {
  return [held = shared(function)](const UnrollState& state) {
    const py::gil_scoped_acquire gil;
    const py::tuple result = call_closure(*held, state);
    return UnrollResult{.state = result[0].cast<UnrollState>(), .loss = loss_from(result[1])};
  };
}

}  // namespace

void bind_unrolled(py::module_& module) {
  py::class_<PersistentES> type(module, "PersistentES", "What fwdgrad.PersistentES wraps.");
  type.def(py::init([](std::shared_ptr<detail::Model> model,
                       const std::vector<at::Tensor>& parameters, const EstimatorOptions& options,
                       std::optional<int64_t> windows, std::function<UnrollState()> start,
                       UnrollVariant variant, bool staggered) {
        return PersistentES(Estimator(std::move(model), parameters, options),
                            {.windows = windows.value_or(UnrollOptions::kEndless),
                             .start = std::move(start),
                             .variant = variant,
                             .staggered = staggered});
      }))
      .def(
          "backward",
          [](PersistentES& self, const py::function& function) {
            const Unroll unroll = unroll_of(function);
            const Working working;
            return self.backward(unroll);
          },
          "Runs a window for every member.")
      .def("ask", &PersistentES::ask, ReleasesGil(), "Returns this window's candidates.")
      .def("restarts", &PersistentES::restarts, ReleasesGil(), "Says which begin an episode.")
      .def("restart", &PersistentES::restart, ReleasesGil(), "Makes some begin an episode.")
      .def("states", &PersistentES::states, ReleasesGil(), "Returns their states.")
      .def("tell",
           py::overload_cast<const Candidates&, const at::Tensor&, const UnrollState&>(
               &PersistentES::tell),
           ReleasesGil(), "Takes their losses and states.")
      .def_property("sigma", &PersistentES::sigma, &PersistentES::set_sigma, "The probe's sigma.")
      .def_property_readonly("step", &PersistentES::step, "The number of windows run.")
      .def_property_readonly("options", &PersistentES::options, "Its estimator's options.");
  add_state_dict(type);
}

}  // namespace fwdgrad::python
