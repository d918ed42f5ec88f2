// TorchScript files that Python saved, with scripts/make_scripts.py.
#include "fwdgrad/trace/script.h"

#include <torch/csrc/jit/serialization/import.h>

#include "support/guesses.h"

namespace fwdgrad::testing {
namespace {

struct Script {
  torch::jit::Module module;
  at::Tensor images = torch::linspace(0, 200, 80, at::kDouble).sin().view({5, 1, 4, 4});

  explicit Script(const std::string& name)
      : module(torch::jit::load(FWDGRAD_TESTS "/trace/scripts/" + name + ".pt")) {}

  [[nodiscard]] Objective objective() {
    return Objective::cross_entropy([this] { return module.forward({images}).toTensor(); },
                                    torch::tensor({0, 1, 2, 1, 0}));
  }

  [[nodiscard]] std::vector<at::Tensor> parameters() const { return detail::parameters_of(module); }
};

}  // namespace

TEST_CASE("TorchScript from Python matches backprop, also once it has been optimised",
          "[general][script]") {
  const std::string name = GENERATE("scripted", "traced");
  const bool dual = GENERATE(true, false);
  const int earlier_passes = GENERATE(1, 5);
  CAPTURE(name, dual, earlier_passes);
  Script script(name);
  at::Tensor gradient;
  for (int pass = 0; pass < earlier_passes; ++pass) {
    gradient = backprop(script.objective(), script.parameters());
  }
  Estimator estimator(script.module,
                      {.population = 3, .probe = dual ? Probe(Dual{}) : Antithetic{.sigma = 1e-6}});
  const auto slopes = estimator.directions()->project(gradient);
  const auto estimate = estimator.estimate(script.objective());
  REQUIRE(estimate.loop_reason.empty());
  REQUIRE(relative_gap(estimate.slopes, slopes) < (dual ? 1e-10 : 1e-7));
}

TEST_CASE("Activation perturbation finds the layers in TorchScript", "[general][script]") {
  Script script(GENERATE("scripted", "traced"));
  // The five examples have 8 outputs of the convolution and 3 of the head, so these span them.
  Estimator estimator(script.module, {.population = 55,
                                      .distribution = Distribution::kOrthogonal,
                                      .perturb = Perturb::kActivations});
  const auto gradients = estimator.estimate(script.objective()).gradients;
  const auto expected = torch::autograd::grad({script.objective()()}, script.parameters());
  REQUIRE(relative_gap(gradients.front(), expected.front()) < 1e-10);
  REQUIRE(relative_gap(gradients.back(), expected.back()) < 1e-10);
}

TEST_CASE("A TorchScript module's buffers advance as in one forward pass", "[general][script]") {
  Script plain("scripted");
  plain.objective()();
  Script probed("scripted");
  Estimator(probed.module, {.population = 5, .chunk_size = 2}).estimate(probed.objective());
  REQUIRE(flat_copy(detail::model_of(probed.module)->buffers)
              .equal(flat_copy(detail::model_of(plain.module)->buffers)));
}

TEST_CASE("LeanES and BFG take a TorchScript module that has been optimised", "[general][script]") {
  Script script("scripted");
  at::Tensor gradient;
  for (int pass = 0; pass < 5; ++pass) {
    gradient = backprop(script.objective(), script.parameters());
  }
  const EstimatorOptions options{.population = 2, .probe = Antithetic{.sigma = 1e-6}};
  const auto slopes = Estimator(script.module, options).directions()->project(gradient);
  const auto lean = optim::LeanES(script.module, 0, options).descend(script.objective());
  REQUIRE(relative_gap(lean.slopes, slopes) < 1e-7);
  optim::BFG bfg(script.module, 0, {.guess = fixed_guess(gradient)});
  REQUIRE(relative_gap(bfg.descend(script.objective()).dense(), gradient) < 1e-10);
}

TEST_CASE("An optimised graph that the estimator cannot undo is refused", "[general][script]") {
  Script script("scripted");
  for (int pass = 0; pass < 5; ++pass) {
    backprop(script.objective(), script.parameters());
  }
  REQUIRE_THROWS_WITH(Estimator(script.parameters()).estimate(script.objective()),
                      ContainsSubstring("Give the estimator the torch::jit::Module"));
}

}  // namespace fwdgrad::testing
