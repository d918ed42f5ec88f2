// Gradientless Descent and Joint Descent. The classes in fwdgrad.optim wrap the ones here.
#include "fwdgrad/joint/joint.h"

#include <torch/nn/module.h>

#include "fwdgrad/estimator/estimator.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"
#include "python/native/state.h"
#include "python/native/trainer.h"

namespace fwdgrad::python {
namespace {

using namespace optim;

constexpr const char* kSeedDoc = "It is an int from 0 to 2**64 - 1.";
constexpr const char* kCacheDoc =
    "It says whether to reuse the last loss. That is wrong if the loss changes between iterations.";
constexpr const char* kMaxRadiusDoc = "It is the largest radius that a search tries.";
constexpr const char* kMinRadiusDoc = "The radii halve down to this. Each costs one loss.";
constexpr const char* kCoinDoc = "It is the chance that an iteration trains, and does not tune.";

void bind_hyperparameters(py::module_& module) {
  record<Hyperparameter>(
      module, "Hyperparameter", "A variable that has values but no gradient.",
      {field("name", &Hyperparameter::name, "It is a string."),
       field("value", &Hyperparameter::value, "It is where it starts, a number."),
       field("low", &Hyperparameter::low, "It never goes below this number, even on trial."),
       field("high", &Hyperparameter::high, "It never goes above this number."),
       field("scale", &Hyperparameter::scale, "A search moves it on a 'linear' or 'log' scale."),
       field("apply", &Hyperparameter::apply,
             "It is a function that is given the first value and each later one, or None.")});
  py::class_<Hyperparameters>(
      module, "Hyperparameters",
      "A list of Hyperparameter, whose present values a loss reads by name, as in tuned['decay'].",
      py::is_final())
      .def(py::init<std::vector<Hyperparameter>>(), py::arg("hyperparameters"))
      .def("__getitem__", &Hyperparameters::operator[], py::arg("name"), py::pos_only())
      .def("all", &Hyperparameters::all, py::return_value_policy::copy,
           "Returns them in the order given, each with its present value.")
      .def("__repr__", [](const Hyperparameters& self) {
        py::dict values;
        for (const auto& each : self.all()) {
          values[each.name.c_str()] = each.value;
        }
        return c10::str("<Hyperparameters ", py::repr(values), ">");
      });
  py::class_<Tunables>(module, "Tunables", "What a search tunes.")
      .def(py::init<const Hyperparameters&>())
      .def(py::init<std::vector<at::Tensor>>());
}

void bind_search_options(py::module_& module) {
  record<GLDSearchOptions>(module, "GLDSearchOptions", "The keywords of GLDSearch.",
                           {field("max_radius", &GLDSearchOptions::max_radius, kMaxRadiusDoc),
                            field("min_radius", &GLDSearchOptions::min_radius, kMinRadiusDoc),
                            field("cache_loss", &GLDSearchOptions::cache_loss, kCacheDoc),
                            field("seed", &GLDSearchOptions::seed, kSeedDoc)});
  record<GLDFastOptions>(
      module, "GLDFastOptions", "The keywords of GLDFast.",
      {field("radius", &GLDFastOptions::radius, "It is about the distance to the minimum."),
       field("condition_number", &GLDFastOptions::condition_number,
             "It is a bound on that of the loss, which you must set."),
       field("cache_loss", &GLDFastOptions::cache_loss, kCacheDoc),
       field("seed", &GLDFastOptions::seed, kSeedDoc)});

  using Joint = JointDescentOptions;
  record<Joint>(
      module, "JointDescentOptions", "The keywords of JointDescent.",
      {field("train_probability", &Joint::train_probability, kCoinDoc),
       field("max_radius", &Joint::max_radius, kMaxRadiusDoc),
       field("min_radius", &Joint::min_radius, kMinRadiusDoc),
       field("cache_loss", &Joint::cache_loss, kCacheDoc), field("seed", &Joint::seed, kSeedDoc)});

  using Fast = AcceleratedJointDescentOptions;
  record<Fast>(
      module, "AcceleratedJointDescentOptions", "The keywords of AcceleratedJointDescent.",
      {field("strong_convexity", &Fast::strong_convexity,
             "It is the loss's least curvature, which you must set."),
       field("smoothness", &Fast::smoothness, "It is its greatest curvature, which you must set."),
       field("variance_bound", &Fast::variance_bound,
             "It is 'safe', which is the paper's, or 'tight'."),
       field("variance_constant", &Fast::variance_constant,
             "It is E|g|^2 / |gradient|^2, at least 1, or 0 to take the bound."),
       field("train_probability", &Fast::train_probability, kCoinDoc),
       field("smoothing", &Fast::smoothing, "It is the length of the finite difference."),
       field("seed", &Fast::seed, kSeedDoc)});
}

void bind_searches(py::module_& module) {
  py::class_<ClosureOptimizer> base(module, "ClosureOptimizer", "The base of the searches.");
  base.def("descend", &ClosureOptimizer::descend, ReleasesGil(), "Takes one iteration.")
      .def_property_readonly("iterations", &ClosureOptimizer::iterations, "Their number.")
      .def_property_readonly(
          "evaluations", [](const ClosureOptimizer& self) { return self.evaluations(); },
          "Its calls of the loss.")
      .def(
          "groups",
          [](const ClosureOptimizer& self) {
            std::vector<std::vector<at::Tensor>> groups;
            for (const auto& group : self.param_groups()) {
              groups.push_back(group.params());
            }
            return groups;
          },
          "Returns the tensors that it moves.");
  add_state_dict(base);

  py::class_<GLDSearch, ClosureOptimizer>(module, "GLDSearch", "Gradientless Descent.")
      .def(py::init<const Tunables&, const GLDSearchOptions&>());
  py::class_<GLDFast, ClosureOptimizer>(module, "GLDFast", "Its form for a known curvature.")
      .def(py::init<const Tunables&, const GLDFastOptions&>());
  py::class_<JointDescent, ClosureOptimizer>(module, "JointDescent", "Joint Descent.")
      .def(py::init<Trainer&, const Tunables&, const JointDescentOptions&, GradientFeed>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 5>());
  using Fast = AcceleratedJointDescent;
  py::class_<Fast, ClosureOptimizer>(module, "AcceleratedJointDescent", "Its accelerated form.")
      .def(py::init<const std::vector<at::Tensor>&, const Tunables&,
                    const AcceleratedJointDescentOptions&, GradientFeed>(),
           py::keep_alive<1, 5>())
      .def_property_readonly("variance_constant", &Fast::variance_constant, "It is rho.")
      .def(
          "momentum_point",
          [](const Fast& self) {
            return std::vector(self.momentum_point().begin(), self.momentum_point().end());
          },
          "Returns v.")
      .def("restart", &Fast::restart, "Sets v to z.");
}

/// Holds a Python module's tensors, which the tuner copies and puts back.
struct HeldTensors : torch::nn::Module {
  HeldTensors(const std::vector<at::Tensor>& parameters, const std::vector<at::Tensor>& buffers) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      register_parameter(std::to_string(i), parameters[i], parameters[i].requires_grad());
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      register_buffer(std::to_string(i), buffers[i]);
    }
  }
};

void bind_tuner(py::module_& module) {
  using Options = LookAheadOptions;
  record<Options>(
      module, "LookAheadOptions", "The keywords of LookAheadTuner.",
      {field("budget", &Options::budget, "It is the cost of the run. A training step costs 1."),
       field("validation_cost", &Options::validation_cost, "It is that of a validation loss."),
       field("look_ahead_steps", &Options::look_ahead_steps,
             "It counts the steps that each candidate of a round trains for."),
       field("min_learning_rate", &Options::min_learning_rate, "The rate stays at or above it."),
       field("max_learning_rate", &Options::max_learning_rate, "The rate stays at or below it."),
       field("spread", &Options::spread,
             "It is the standard deviation of a move in each other hyperparameter."),
       field("coarse_rounds", &Options::coarse_rounds, "It counts the warm-up's first rounds."),
       field("coarse_radius", &Options::coarse_radius, "It is how far those move ln(rate)."),
       field("fine_rounds", &Options::fine_rounds, "It counts the warm-up's last rounds."),
       field("fine_radius", &Options::fine_radius, "It is how far those move ln(rate)."),
       field("back_off", &Options::back_off,
             "It multiplies the rate after the warm-up. None is 0.5, or 0.03 if an Estimator is "
             "the feed."),
       field("train_probability", &Options::train_probability, kCoinDoc),
       field("radius", &Options::radius, "It is how far a later round moves ln(rate)."),
       field("bias", &Options::bias,
             "It is the early preference for larger rates. None is 0.15, or 0 if an Estimator is "
             "the feed."),
       field("seed", &Options::seed, kSeedDoc)});
  record<LookAheadStep>(
      module, "LookAheadStep", "What one iteration of LookAheadTuner did.",
      {field("move", &LookAheadStep::move, "It is 'warm_up', 'train' or 'tune'."),
       field(
           "loss", &LookAheadStep::loss,
           "It is the batch's loss before training, or the validation loss of a round's winner.")});

  py::class_<HeldTensors, std::shared_ptr<HeldTensors>>(module, "HeldTensors",
                                                        "A module's parameters and buffers.")
      .def(py::init<const std::vector<at::Tensor>&, const std::vector<at::Tensor>&>());
  py::class_<LookAheadTuner> tuner(module, "LookAheadTuner", "The look-ahead tuner.");
  tuner
      .def(py::init<HeldTensors&, Trainer&, const Hyperparameters&, const Options&, GradientFeed>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 6>())
      .def("step", &LookAheadTuner::step, ReleasesGil(), "Takes one iteration.")
      .def_property_readonly("finished", &LookAheadTuner::finished, "Whether it has to stop.")
      .def_property_readonly("cost", &LookAheadTuner::cost, "What it has spent.")
      .def_property_readonly("learning_rate", &LookAheadTuner::learning_rate, "The present one.")
      .def_property_readonly("iterations", &LookAheadTuner::iterations, "Their number.")
      .def_property_readonly(
          "evaluations", [](const LookAheadTuner& self) { return self.evaluations(); },
          "Its calls of the loss.");
  add_state_dict(tuner);
}

GradientFeed feed_of(const py::function& function) {
  return GradientFeed([held = shared(function)](const Objective& objective) {
    const py::gil_scoped_acquire gil;
    return returned<at::Tensor>((*held)(objective), "fwdgrad: the feed", "the loss as a tensor");
  });
}

}  // namespace

void bind_joint(py::module_& module) {
  record<Evaluations>(
      module, "Evaluations", "How often a joint method has called the loss.",
      {field("values", &Evaluations::values, "It counts calls for the value alone."),
       field("gradients", &Evaluations::gradients, "It counts gradients, by whatever means."),
       field("failures", &Evaluations::failures, "It counts those of both that were not finite.")});
  py::class_<Trainer>(module, "Trainer", "An optimiser, as the joint methods see it.")
      .def(py::init<const py::object&, bool, bool>());
  py::class_<GradientFeed>(module, "GradientFeed", "Where a joint method's gradients come from.")
      .def(py::init<>())
      .def(py::init<Estimator&>(), py::keep_alive<1, 2>())
      .def(py::init(&feed_of));
  bind_hyperparameters(module);
  bind_search_options(module);
  bind_searches(module);
  bind_tuner(module);
}

}  // namespace fwdgrad::python
