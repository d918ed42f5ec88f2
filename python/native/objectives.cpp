// Objectives, and what the Python modules Mlp and Quadratic take from those of the library.
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/objectives/mlp.h"
#include "fwdgrad/objectives/quadratic.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"

namespace fwdgrad::python {
namespace {

/// Returns the start, the Hessian or its diagonal, and the linear term.
std::vector<at::Tensor> tensors_of(const Quadratic& quadratic) {
  const auto buffers = quadratic->named_buffers();
  return {quadratic->x.detach(), buffers["hessian"], buffers["linear"]};
}

}  // namespace

void bind_objectives(py::module_& module) {
  py::class_<Objective>(
      module, "Objective",
      "A scalar loss of the current parameters. Any closure will do in place of one.\n\n"
      "It may be called several times for one estimate, so it should take its batch from outside.\n"
      "The two factories also show the network's outputs, which some methods need.",
      py::is_final())
      .def(py::init([](const py::function& loss) { return Objective(closure_of(loss)); }),
           py::arg("loss"))
      .def_static(
          "cross_entropy",
          [](const py::function& logits, const at::Tensor& labels) {
            return Objective::cross_entropy(closure_of(logits), labels);
          },
          py::arg("logits"), py::arg("labels"),
          "Returns the mean cross-entropy of labels, [examples], under what logits() returns:\n"
          "[examples, classes]. For sequences they are [examples, tokens] and [examples, tokens,\n"
          "classes], and the mean leaves out the tokens whose label is -100.")
      .def_static(
          "squared_error",
          [](const py::function& outputs, const at::Tensor& targets) {
            return Objective::squared_error(closure_of(outputs), targets);
          },
          py::arg("outputs"), py::arg("targets"),
          "Returns half the squared distance from what outputs() returns to targets, as a mean\n"
          "over the examples.")
      .def("__call__", &Objective::operator(), ReleasesGil(),
           "Evaluates the loss as ordinary PyTorch code, so objective().backward() is backprop.");

  module.def(
      "mlp_weights",
      [](std::vector<int64_t> sizes, Activation activation, uint64_t seed) {
        return Mlp({.sizes = std::move(sizes), .activation = activation, .seed = seed})
            ->parameters();
      },
      "Returns the initial weights and biases of an Mlp.");
  module.def(
      "mlp_objective",
      [](std::vector<at::Tensor> parameters, Activation activation, const at::Tensor& inputs,
         const at::Tensor& labels) {
        return detail::perceptron_objective({.parameters = std::move(parameters),
                                             .activation = activation,
                                             .inputs = inputs,
                                             .loss = {.labels = labels}});
      },
      "Returns an Mlp's cross-entropy, with its layers laid open for the fused backend.");

  module.def(
      "spherical_quadratic",
      [](const at::Tensor& start, std::optional<int64_t> intrinsic_dimension) {
        return tensors_of(Quadratic::spherical(start, intrinsic_dimension));
      },
      "Returns the tensors of Quadratic.spherical.");
  module.def(
      "diagonal_quadratic",
      [](const at::Tensor& start, const at::Tensor& eigenvalues) {
        return tensors_of(Quadratic::diagonal(start, eigenvalues));
      },
      "Returns the tensors of Quadratic.diagonal.");
  module.def(
      "dense_quadratic",
      [](const at::Tensor& start, const at::Tensor& hessian,
         const std::optional<at::Tensor>& linear) {
        return tensors_of(Quadratic::dense(start, hessian, linear.value_or(at::Tensor())));
      },
      "Returns the tensors of Quadratic.dense.");
}

}  // namespace fwdgrad::python
