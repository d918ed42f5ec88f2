// Directions, and noises that are written in Python.
#include "fwdgrad/noise/standard.h"
#include "python/native/bindings.h"
#include "python/native/calls.h"
#include "python/native/record.h"

namespace fwdgrad::python {
namespace {

using Tensors = std::vector<at::Tensor>;
using OptionalTensors = std::vector<std::optional<at::Tensor>>;

class PythonDirections : public Directions, public py::trampoline_self_life_support {
 public:
  PythonDirections(Layout layout, int64_t population) : Directions(std::move(layout), population) {}

  [[nodiscard]] Tensors rescale(Tensors sums) const override {
    return Overrides<Directions>(this)
        .optional<Tensors>("rescale", "a list of tensors", sums)
        .value_or(sums);
  }

 protected:
  [[nodiscard]] Tensors draw(int64_t first, int64_t count) const override {
    return Overrides<Directions>(this).required<Tensors>("draw", "a list of tensors", first, count);
  }
};

template <typename Base>
class PythonNoise : public Base, public py::trampoline_self_life_support {
 public:
  [[nodiscard]] std::shared_ptr<const Directions> draw(const DrawContext& context) const override {
    const Overrides<Base> python(this);
    const auto drawn = python.required("draw", "", context);
    const auto* directions =
        returned<const Directions*>(drawn, python.class_name() + ".draw", "fwdgrad.Directions");
    // The Python object stays alive, so that `variance` is given that same object.
    return {shared(drawn), directions};
  }

  [[nodiscard]] NoiseTraits traits() const override {
    return Overrides<Base>(this)
        .template optional<NoiseTraits>("traits", "fwdgrad.NoiseTraits")
        .value_or(NoiseTraits{});
  }

  [[nodiscard]] std::string name() const override {
    const Overrides<Base> python(this);
    return python.template optional<std::string>("name", "a string").value_or(python.class_name());
  }

  [[nodiscard]] std::optional<double> variance(const Directions& directions,
                                               const at::Tensor& gradient) const override {
    return Overrides<Base>(this)
        .template optional<std::optional<double>>("variance", "a number or None", &directions,
                                                  gradient)
        .value_or(std::nullopt);
  }
};

class PythonLearningNoise : public PythonNoise<LearningNoise> {
 public:
  void update(const NoiseFeedback& feedback) override {
    Overrides<LearningNoise>(this).required("update", "", feedback);
  }

  [[nodiscard]] Tensors state() const override {
    Tensors tensors;
    for (const auto& tensor : Overrides<LearningNoise>(this).required<OptionalTensors>(
             "state", "a list of tensors, of which any may be None")) {
      tensors.push_back(tensor.value_or(at::Tensor()));
    }
    return tensors;
  }

  void set_state(Tensors state) override {
    Overrides<LearningNoise>(this).required("set_state", "", state);
  }
};

Transform transform_of(const py::function& function) {
  return [held = shared(function)](const Tensors& tensors) {
    const py::gil_scoped_acquire gil;
    return returned<Tensors>((*held)(tensors), "fwdgrad.transformed: the function",
                             "a list of tensors");
  };
}

void bind_layout(py::module_& module) {
  record<Layout::Entry>(module, "LayoutEntry", "The shape and dtype of one perturbed tensor.",
                        {field("shape", &Layout::Entry::shape, "It is a list of ints."),
                         field("dtype", &Layout::Entry::dtype, "It is a torch.dtype.")});
  record<Layout>(
      module, "Layout", "How a list of tensors on one device lines up as one vector of D values.",
      {field("entries", &Layout::entries, "It has a LayoutEntry for each tensor."),
       field("problems", &Layout::problems,
             "It lists the leading dimensions, shared by all entries, of independent problems."),
       field("device", &Layout::device, "It is a torch.device.")})
      .def_static(
          "of", [](const Tensors& tensors, int64_t dims) { return Layout::of(tensors, dims); },
          py::arg("tensors"), py::arg("problem_dims") = 0, "Returns the layout of these tensors.")
      .def_property_readonly("dimension", &Layout::dimension, "D, the size of one problem.")
      .def_property_readonly("working_dtype", &Layout::working_dtype,
                             "float64 if any entry is, and otherwise float32.")
      .def(
          "join",
          [](const Layout& self, const Tensors& tensors) {
            detail::check_fit("fwdgrad::Layout::join", tensors, self);
            return self.join(tensors);
          },
          py::arg("tensors"), "From a tensor for each entry, returns [..., D].")
      .def("split", &Layout::split, py::arg("flat"),
           "From [..., D], returns a tensor for each entry.");
}

void bind_directions(py::module_& module) {
  py::class_<Directions, PythonDirections, py::smart_holder>(
      module, "Directions",
      "One step's S directions in D dimensions, the rows of a matrix E that need not be stored.\n\n"
      "draw_standard and transformed make most that a Noise needs. A class of your own defines\n"
      "draw(first, count), which does the work of members. A member's values must not depend on\n"
      "the range that it is drawn in.")
      .def(py::init_alias<Layout, int64_t>(), py::arg("layout"), py::arg("population"))
      .def_property_readonly("population", &Directions::population, "S.")
      .def_property_readonly("dimension", &Directions::dimension, "D.")
      .def_property_readonly("layout", &Directions::layout, "The tensors that they perturb.")
      .def("members", &Directions::members, py::arg("first"), py::arg("count"), ReleasesGil(),
           "Returns count rows of E, as a stack of count tensors for each parameter.")
      .def("dense", &Directions::dense, ReleasesGil(), "Returns all of E: [..., S, D].")
      .def("project", &Directions::project, py::arg("v"), ReleasesGil(),
           "Returns E v, the slopes that a gradient of v would give: [..., D] to [..., S].")
      .def("combine", &Directions::combine, py::arg("coefficients"), ReleasesGil(),
           "Returns the directions summed with these coefficients: [..., S] to [..., D].")
      .def("rescale", &Directions::rescale, py::arg("sums"),
           "Turns those sums into the estimate, for directions whose covariance is not I.")
      .def("__repr__", [](const Directions& self) {
        return c10::str("Directions(population=", self.population(),
                        ", dimension=", self.dimension(), ")");
      });

  record<DrawContext>(
      module, "DrawContext", "What a noise is asked to draw.",
      {field("layout", &DrawContext::layout, "It is the Layout of the tensors to perturb."),
       field("population", &DrawContext::population, "It is S, an int."),
       field("key", &DrawContext::key, "It is an int, the source of all the draw's randomness.")})
      .def("fork", &DrawContext::fork, py::arg("label"),
           "Returns this context with another key, for a draw that is independent of the first.");
  module.def("draw_standard", &draw_standard, py::arg("context"),
             py::arg("distribution") = Distribution::kGaussian, py::arg("rank") = 0, ReleasesGil(),
             "Returns the directions that the options distribution and rank stand for.");
  module.def(
      "transformed",
      [](std::shared_ptr<const Directions> base, const py::function& transform,
         const std::optional<py::function>& rescale) {
        return transformed(std::move(base), transform_of(transform),
                           rescale ? transform_of(*rescale) : Transform());
      },
      py::arg("base").none(false), py::arg("transform"), py::arg("rescale") = py::none(),
      "Returns base with transform applied to each chunk of members as it is drawn.\n\n"
      "Both functions take a tensor for each perturbed one, and return tensors of the same\n"
      "shapes. For transform, the first dimension counts the members, and none may affect\n"
      "another. rescale corrects the estimate for the transform.");
}

}  // namespace

void bind_noise(py::module_& module) {
  bind_layout(module);
  bind_directions(module);
  record<NoiseTraits>(
      module, "NoiseTraits", "What a noise promises. It is always safe to promise nothing.",
      {field("unbiased", &NoiseTraits::unbiased,
             "It says whether the mean of slopes has the gradient as its mean."),
       field("symmetric", &NoiseTraits::symmetric,
             "It says whether reordering the coordinates or changing their signs keeps the law."),
       field("distribution", &NoiseTraits::distribution,
             "Name one only if draw returns draw_standard of it, untouched."),
       field("rank", &NoiseTraits::rank, "It is the rank of that standard draw, an int."),
       field("weights_only", &NoiseTraits::weights_only,
             "It says whether the noise cannot perturb activations."),
       field("follows_gradient", &NoiseTraits::follows_gradient,
             "It says whether the noise leans towards its own idea of the gradient.")});
  record<NoiseFeedback>(
      module, "NoiseFeedback", "What a step showed. It is the same on every rank.",
      {read_only("readings", &NoiseFeedback::readings, "They are the step's Readings."),
       read_only("coefficients", &NoiseFeedback::coefficients,
                 "They are what the rule made of the readings: [..., S]."),
       read_only("estimate", &NoiseFeedback::estimate,
                 "It is the estimate before any guess is used: [..., D].")});

  py::class_<Noise, PythonNoise<Noise>, py::smart_holder>(
      module, "Noise", "Derive from this, and pass one as noise=, to perturb with your own noise.")
      .def(py::init_alias<>())
      .def("draw", &Noise::draw, py::arg("context"),
           "Returns one step's Directions, with finite values. You must define it.\n\n"
           "They are drawn again in pieces, and on other ranks, so they must depend only on the\n"
           "context and this noise's state. draw_standard and transformed ensure that.")
      .def("traits", &Noise::traits, "Returns its NoiseTraits. By default it promises nothing.")
      .def("name", &Noise::name, "Stands in errors and state dicts. It is the class's by default.")
      .def("variance", &Noise::variance, py::arg("directions"), py::arg("gradient"),
           "For diagnose, returns the variance of the mean of slopes, or None if it is unknown.");
  py::class_<LearningNoise, Noise, PythonLearningNoise, py::smart_holder>(
      module, "LearningNoise",
      "A noise that changes from step to step. You must define its three further methods.")
      .def(py::init_alias<>())
      .def("update", &LearningNoise::update, py::arg("feedback"),
           "Ends each estimate. If it or the rest of the step raises, the state is put back.")
      .def("state", &LearningNoise::state,
           "Returns all that update changes, as a list of tensors, of which any may be None.")
      .def("set_state", &LearningNoise::set_state, py::arg("state"),
           "Takes back what state returned. The tensors may be on another device.");
}

}  // namespace fwdgrad::python
