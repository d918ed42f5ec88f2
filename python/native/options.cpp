// An estimator's options, and the methods that have names.
#include "fwdgrad/core/guess.h"
#include "fwdgrad/core/noise.h"
#include "fwdgrad/estimator/method_options.h"
#include "python/native/bindings.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

constexpr const char* kSigmaDoc =
    "It is the size of a perturbation, a positive number. With None, the first step measures one.";

void bind_probes(py::module_& module) {
  record<Dual>(module, "Dual", "Forward gradients: the exact slope, by forward-mode derivatives.");
  record<Antithetic>(module, "Antithetic",
                     "Antithetic ES: the slope is (f(x + sigma e) - f(x - sigma e)) / (2 sigma).",
                     {field("sigma", &Antithetic::sigma, kSigmaDoc)});
  record<OneSided>(module, "OneSided",
                   "One-sided ES: the slope is (f(x + sigma e) - f(x)) / sigma.",
                   {field("sigma", &OneSided::sigma, kSigmaDoc)});
  record<Plain>(module, "Plain",
                "Plain ES: f(x + sigma e) / sigma. Its variance grows like (f(x) / sigma)^2.",
                {field("sigma", &Plain::sigma, kSigmaDoc)});
}

void bind_guess_uses(py::module_& module) {
  record<ControlVariate>(module, "ControlVariate",
                         "Adds to the guess m an estimate of g - m, which keeps it unbiased.");
  record<GuessAlone>(module, "GuessAlone", "Takes the guess itself, which is biased.");
  record<AlongGuess>(module, "AlongGuess",
                     "Biased FG: the gradient's projection on the guess, from one slope.");
  record<BestStepAlongGuess>(
      module, "BestStepAlongGuess",
      "The step along the guess that, at a learning rate of 1, is the best on a quadratic.",
      {field("sigma", &BestStepAlongGuess::sigma,
             "It is the distance between the losses that give the curvature.")});
}

void bind_credits(py::module_& module) {
  record<ExampleCredit>(module, "ExampleCredit",
                        "Weighs the noise on an example's activations by that example's slope.");
  record<CausalCredit>(
      module, "CausalCredit",
      "Weighs the noise at a token by the slopes of its own loss and the later ones. It is "
      "unbiased\n"
      "at a discount of 1, where a step raises if a token affects an earlier loss.",
      {field("discount", &CausalCredit::discount,
             "It is a number from 0 to 1, the factor for each token of distance.")});
  record<OwnCredit>(
      module, "OwnCredit",
      "Weighs the noise at a token, or an example, by its own loss's slope alone. It\n"
      "has the least variance, but drops what each does for the others.");
}

void bind_estimator_options(py::module_& module) {
  record<Guide>(
      module, "Guide",
      "Guided ES: part of each direction lies in the span of the latest surrogate gradients.",
      {field("history", &Guide::history, "It is how many surrogates are kept, an int."),
       field("mix", &Guide::mix,
             "It is the isotropic share of a direction's squared length, above 0 and at most 1."),
       field("scale", &Guide::scale, "It is a number that multiplies the estimate."),
       field("unbiased", &Guide::unbiased,
             "It says whether to remove the bias, at the cost of more variance."),
       field("from_estimates", &Guide::from_estimates,
             "It says whether past estimates are the surrogates. If not, make a GuidedNoise, and "
             "call its add_surrogate.")});

  using Options = EstimatorOptions;
  record<Options>(
      module, "EstimatorOptions", "The keywords of Estimator.",
      {field("population", &Options::population,
             "It is S, the number of directions in each estimate, an int up to 10**8."),
       field("probe", &Options::probe,
             "It is fwdgrad.Dual() for FG, or for ES fwdgrad.Antithetic(), OneSided() or Plain(). "
             "None is FG, but for LeanES on weights it is Antithetic()."),
       field("distribution", &Options::distribution,
             "It is 'gaussian', 'rademacher', 'sphere' or 'orthogonal'."),
       field("seed", &Options::seed,
             "It is an int from 0 to 2**64 - 1, which decides all directions."),
       field("backend", &Options::backend,
             "It is 'auto', 'fused', 'torch', or 'simulated', which USES BACKPROPAGATION."),
       field("reduced_draw", &Options::reduced_draw,
             "It says whether a step may draw only the noise that the batch can see."),
       field("batched", &Options::batched,
             "It says whether the torch backend may evaluate many members in one pass."),
       field("chunk_size", &Options::chunk_size,
             "It is the most members held at once, an int, or 0 to choose by memory_budget."),
       field("guess", &Options::guess, "It is a Guess of the gradient, or None."),
       field("guess_use", &Options::guess_use,
             "It is fwdgrad.ControlVariate(), GuessAlone(), AlongGuess() or BestStepAlongGuess()."),
       field("problem_dims", &Options::problem_dims,
             "It counts the leading dimensions of each parameter that index separate problems."),
       field("memory_budget", &Options::memory_budget,
             "It is the bytes for a chunk, an int, or 0 for 256 MiB on a CPU and 4 GiB on a GPU."),
       field("rule", &Options::rule,
             "It is fwdgrad.MeanOfSlopes(), CentredRanks(), Projection(), GaussNewton(), "
             "StandardisedLosses(), NESUtilities(), BestPairs(kept), or a CoefficientRule of your "
             "own."),
       field("perturb", &Options::perturb,
             "It is 'weights' or 'activations', or for an Mlp 'range' or 'transpose'."),
       field("rank", &Options::rank,
             "It is the rank of each weight matrix's noise, up to 4,096, or 0 for full rank."),
       field("split_batch", &Options::split_batch,
             "It says whether, with a rank, each member sees only its own part of the batch."),
       field("guide", &Options::guide, "It is a Guide, or None."),
       field("noise", &Options::noise, "It is a Noise of your own, or None."),
       field("accept_noisy_loss", &Options::accept_noisy_loss,
             "It says whether to go on although the loss differs between calls."),
       field("credit", &Options::credit,
             "It is fwdgrad.ExampleCredit(), CausalCredit() or OwnCredit(), for activations."),
       field("whitening", &Options::whitening,
             "It is a number from 0 to 10,000. With activations, it damps the directions in which "
             "most of a linear layer's inputs point."),
       field("normalise", &Options::normalise,
             "It says whether to divide each parameter's estimate by its root mean square."),
       field("sharding", &Options::sharding,
             "It is a Sharding, such as fwdgrad.Sharding(fwdgrad.torch_world()).")});
  module.def("is_unbiased", &is_unbiased, py::arg("options"),
             "Returns whether the estimate's mean is the gradient.");
}

void bind_methods(py::module_& module) {
  record<NamedMethod>(
      module, "NamedMethod", "A choice of the library's parts that method= takes by name.",
      {read_only("name", &NamedMethod::name, "It is what method= takes."),
       read_only("label", &NamedMethod::label, "It is for legends, and says if this is an oracle."),
       read_only("description", &NamedMethod::description, "It is one line.")})
      .def_property_readonly("forward_only", &NamedMethod::forward_only,
                             "Whether it does without any backward pass.");
  module.attr("NAMED_METHODS") = py::tuple(py::cast(kNamedMethods, py::return_value_policy::copy));
  module.def("named_method", &named_method, py::arg("name"),
             "Returns the NamedMethod of this name, or raises with a list of the names.");

  record<MethodSettings>(
      module, "MethodSettings", "What a method's name leaves open.",
      {field("population", &MethodSettings::population, "It is S, an int."),
       field("seed", &MethodSettings::seed, "It is an int from 0 to 2**64 - 1."),
       field("sigma", &MethodSettings::sigma, kSigmaDoc),
       field("distribution", &MethodSettings::distribution, "It is that of the directions."),
       field("rank", &MethodSettings::rank, "It is that of low-rank noise, an int."),
       field("damping", &MethodSettings::damping, "It is that of GaussNewton, a number."),
       field("guess_beta", &MethodSettings::guess_beta,
             "It is the guess's step size, or 0 for one that is stable on this model.")});
  using Tensors = std::vector<at::Tensor>;
  module.def(
      "method_options",
      [](std::string_view name, const Tensors& parameters, const MethodSettings& settings) {
        return method_options(name, parameters, settings);
      },
      "Returns the options of a named method.");
  module.def(
      "guess_beta",
      [](std::string_view name, const Tensors& parameters, const MethodSettings& settings) {
        return guess_beta(name, parameters, settings);
      },
      "Returns the step size of a named method's guess.");
}

}  // namespace

void bind_options(py::module_& module) {
  bind_probes(module);
  bind_guess_uses(module);
  bind_credits(module);
  bind_estimator_options(module);
  bind_methods(module);
}

}  // namespace fwdgrad::python
