// The library's guesses, and guesses that are written in Python.
#include <limits>

#include "fwdgrad/guesses/bootstrapped.h"
#include "fwdgrad/guesses/head_backprop.h"
#include "fwdgrad/guesses/synthetic.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"
#include "python/native/state.h"

namespace fwdgrad::python {
namespace {

/// Returns `use(context)`, for a copy of the context that Python may keep.
template <typename Use>
at::Tensor lending(GuessContext context, const Use& use) {
  const Loan<at::Tensor, const at::Tensor&> loan(
      context.loss_at, "a context's loss_at is valid only until predict returns.");
  context.loss_at = loan.function();
  return use(context);
}

template <typename Base>
class PythonGuess : public Base, public py::trampoline_self_life_support {
 public:
  template <typename... Arguments>
  explicit PythonGuess(Arguments... arguments) : Base(std::move(arguments)...) {}

  [[nodiscard]] at::Tensor predict(const GuessContext& context) override {
    return lending(context, [this](const GuessContext& lent) {
      return Overrides<Base>(this).template required<at::Tensor>("predict", "a tensor", lent);
    });
  }

  void update(const GuessFeedback& feedback) override {
    Overrides<Base>(this).template optional<py::object>("update", "", feedback);
  }

  [[nodiscard]] bool learns_from_slopes() const override {
    return Overrides<Base>(this)
        .template optional<bool>("learns_from_slopes", "a bool")
        .value_or(true);
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    const Overrides<Base> python(this);
    if (saves_itself("state_dict")) {
      Base::save(archive);
      return;
    }
    ArchiveHeader{.name = python.class_name()}.write(archive);
    write_python_state(archive, python.required("state_dict", ""));
  }

  void load(torch::serialize::InputArchive& archive) override {
    const Overrides<Base> python(this);
    if (saves_itself("load_state_dict")) {
      Base::load(archive);
      return;
    }
    ArchiveHeader{.name = python.class_name()}.check(archive);
    python.required("load_state_dict", "", read_python_state(archive));
  }

 private:
  [[nodiscard]] bool saves_itself(const char* method) const {
    return std::is_same_v<Base, StoredGuess> && !py::get_override<Base>(this, method);
  }
};

/// Opens the protected methods to classes that derive from `StoredGuess` in Python.
struct OpenStoredGuess : StoredGuess {
  using StoredGuess::beta;
  using StoredGuess::set_state;
  using StoredGuess::state;
};

void bind_guess_bases(py::module_& module) {
  record<GuessContext>(
      module, "GuessContext",
      "What a guess may look at. Vectors are [..., D]: the trainable parameters, each flattened, "
      "in\n"
      "order. When activations are perturbed, each example has a vector of its layers' outputs.",
      {read_only("position", &GuessContext::position, "It is x, a copy of the parameters."),
       read_only("gate", &GuessContext::gate,
                 "For activations, it is a factor known to be in the gradient, as from a ReLU."),
       read_only("targets", &GuessContext::targets,
                 "If the objective also shows its outputs, they are its targets, one-hot."),
       read_only("output_error", &GuessContext::output_error,
                 "It is then the predictions less the targets.")})
      .def(
          "loss_at",
          [](const GuessContext& self, const at::Tensor& position) {
            return self.loss_at(position);
          },
          py::arg("position"), ReleasesGil(),
          "Returns this step's loss at any position. It is valid until predict returns.");
  record<GuessFeedback>(
      module, "GuessFeedback", "What a step showed, in vectors like those of GuessContext.",
      {read_only("position", &GuessFeedback::position, "It is x, before any optimiser moves it."),
       read_only("guess", &GuessFeedback::guess, "It is m, as predict returned it."),
       read_only("plain", &GuessFeedback::plain,
                 "It is the plain estimate. It may be None unless the guess learns from slopes."),
       read_only("residual", &GuessFeedback::residual,
                 "It is the estimate of g - m, from the same directions."),
       read_only("failed", &GuessFeedback::failed,
                 "It says where nothing could be measured, and nothing should be learned."),
       read_only("population", &GuessFeedback::population, "It is S.")});

  py::class_<Guess, PythonGuess<Guess>, py::smart_holder> guess(
      module, "Guess",
      "A guess m of the gradient, for guess=. One guess serves one estimator.\n\n"
      "A class of your own defines predict. To be saved it also defines state_dict and\n"
      "load_state_dict, or derives from StoredGuess.");
  guess.def(py::init_alias<>())
      .def("predict", &Guess::predict, py::arg("context"), ReleasesGil(),
           "Returns m, with the shape, dtype and device of the position. It must learn nothing.")
      .def("update", &Guess::update, py::arg("feedback"), "Follows each estimate.")
      .def("learns_from_slopes", &Guess::learns_from_slopes,
           "If it returns False, a use of the guess that needs no directions draws none.")
      .def("__repr__", [](py::handle self) { return "<" + class_name(self) + ">"; });
  add_state_dict(guess);

  using State = at::Tensor (StoredGuess::*)(size_t, const at::Tensor&) const;
  py::class_<StoredGuess, Guess, PythonGuess<StoredGuess>, py::smart_holder>(
      module, "StoredGuess",
      "A base for guesses that learn. It keeps the step size beta and a number of tensors that\n"
      "start at zero, and saves those tensors under its name.")
      .def(py::init_alias<std::string, size_t, double, double>(), py::arg("name"),
           py::arg("tensors"), py::arg("beta"),
           py::arg("max_beta") = std::numeric_limits<double>::infinity())
      .def_property_readonly("beta", &OpenStoredGuess::beta, "The step size.")
      .def("state", static_cast<State>(&OpenStoredGuess::state), py::arg("index"), py::arg("like"),
           "Returns the tensor with this index, or zeros in the shape of like if there is none.")
      .def("set_state", &OpenStoredGuess::set_state, py::arg("index"), py::arg("value"),
           "Replaces the tensor with this index.");
}

GuessSource source_of(const py::function& source) {
  return [held = shared(source)](const GuessContext& context) {
    return lending(context, [&](const GuessContext& lent) {
      const py::gil_scoped_acquire gil;
      return returned<at::Tensor>((*held)(lent), "fwdgrad.SyntheticGuess: the source", "a tensor");
    });
  };
}

/// Final, since the library would not call the methods of a Python class that derived from it.
template <typename BuiltIn>
auto built_in_guess(py::module_& module, const char* name, const std::string& doc) {
  return py::class_<BuiltIn, StoredGuess, py::smart_holder>(module, name, doc.c_str(),
                                                            py::is_final());
}

}  // namespace

void bind_guesses(py::module_& module) {
  bind_guess_bases(module);
  built_in_guess<BootstrappedGuess>(
      module, "BootstrappedGuess",
      "A moving average of past plain estimates. Its weight beta must be near 1 / c or below, for\n"
      "the variance constant c.")
      .def(py::init<double>(), py::arg("beta"));

  record<LearnedGuessOptions>(
      module, "LearnedGuessOptions", "The keywords of LearnedGuess.",
      {field("form", &LearnedGuessOptions::form,
             "It is 'diagonal' (d * x), 'bias' (b), 'diagonal_and_bias' or 'dense' (W x)."),
       field("beta", &LearnedGuessOptions::beta,
             "It is the step size, which you must set. guess_beta suggests one."),
       field("max_bytes", &LearnedGuessOptions::max_bytes,
             "It is an int. The dense form refuses a larger matrix.")});
  built_in_guess<LearnedGuess>(
      module, "LearnedGuess",
      with_keywords<LearnedGuessOptions>("A small model of the gradient, fitted to the slopes."))
      .def(py::init([](const py::kwargs& keywords) {
        return LearnedGuess(options_from<LearnedGuessOptions>(keywords));
      }));

  using Synthetic = LearnedSyntheticGuessOptions;
  record<Synthetic>(
      module, "LearnedSyntheticGuessOptions", "The keywords of LearnedSyntheticGuess.",
      {field("features", &Synthetic::features,
             "They are 'output_error', for an Objective that shows its outputs, or 'activations'."),
       field("beta", &Synthetic::beta, "It is the step size, above 0 and at most 1."),
       field("max_bytes", &Synthetic::max_bytes, "It is an int. A larger model is refused.")});
  built_in_guess<LearnedSyntheticGuess>(
      module, "LearnedSyntheticGuess",
      with_keywords<Synthetic>("A linear model of each example's gradient in the layers' outputs,\n"
                               "fitted to the slopes. It needs perturb='activations'."))
      .def(py::init([](const py::kwargs& keywords) {
        return LearnedSyntheticGuess(options_from<Synthetic>(keywords));
      }));

  built_in_guess<SyntheticGuess>(
      module, "SyntheticGuess",
      "A moving average of what source(context) says that the gradient is, with the weight beta "
      "on\n"
      "the new term, from start or from zero. It is forward-only if the source is.")
      .def(
          py::init([](const py::function& source, double beta,
                      const std::optional<at::Tensor>& start) {
            return SyntheticGuess(
                {.source = source_of(source), .beta = beta, .start = start.value_or(at::Tensor())});
          }),
          py::arg("source"), py::kw_only(), py::arg("beta") = SyntheticGuessOptions{}.beta,
          py::arg("start") = py::none());
  py::class_<HeadBackpropGuess, Guess, py::smart_holder>(
      module, "HeadBackpropGuess",
      "The residual guess. It is NOT FORWARD-ONLY: it BACKPROPAGATES THROUGH THE HEAD, though\n"
      "through no block. Each linear layer that writes into the residual stream takes the "
      "gradient\n"
      "at the stream's end. It needs perturb='activations'. With GuessAlone a step is one pass "
      "with\n"
      "no noise, and only those layers and the head's get a gradient.",
      py::is_final())
      .def(py::init<>());
  module.def("true_gradient_oracle", &true_gradient_oracle, py::arg("context"), ReleasesGil(),
             "An oracle for SyntheticGuess: it returns the TRUE GRADIENT, BY BACKPROPAGATION.");
}

}  // namespace fwdgrad::python
