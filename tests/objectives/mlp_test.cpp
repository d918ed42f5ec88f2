#include <sstream>

#include "support/testing.h"

namespace fwdgrad::testing {

TEST_CASE("An Mlp computes what the same stock layers do", "[mlp]") {
  const auto [activation, function] =
      GENERATE(table<Activation, std::function<at::Tensor(const at::Tensor&)>>(
          {{Activation::kRelu, [](const at::Tensor& z) { return nn::ReLU()(z); }},
           {Activation::kElu, [](const at::Tensor& z) { return nn::ELU()(z); }},
           {Activation::kTanh, [](const at::Tensor& z) { return nn::Tanh()(z); }},
           {Activation::kGelu, [](const at::Tensor& z) { return nn::GELU()(z); }}}));
  const Classifier problem({6, 5, 4, 3}, 7, activation);
  const auto layers = problem.mlp->children();
  const auto layer = [&](size_t l, const at::Tensor& x) {
    return layers[l]->as<nn::Linear>()->forward(x);
  };
  const auto logits = layer(2, function(layer(1, function(layer(0, problem.inputs)))));

  REQUIRE(relative_gap(problem.mlp->forward(problem.inputs), logits) < 1e-14);
  REQUIRE(relative_gap(problem.objective()(),
                       nn::functional::cross_entropy(logits, problem.labels)) < 1e-14);
}

TEST_CASE("An Mlp starts with weights of variance 1 / inputs, decided by its seed", "[mlp]") {
  Mlp mlp({.sizes = {400, 100, 50}, .seed = 3});
  for (const auto& parameter : mlp->parameters()) {
    if (parameter.dim() == 1) {
      REQUIRE(parameter.eq(0).all().item<bool>());
    } else {
      const auto scaled = parameter.flatten().square() * parameter.size(1);
      REQUIRE(worst_z_score(scaled, torch::ones({})) < 4.5);
    }
  }
  const auto start = flat_copy(mlp->parameters());
  REQUIRE(flat_copy(Mlp({.sizes = {400, 100, 50}, .seed = 3})->parameters()).equal(start));
  REQUIRE_FALSE(flat_copy(Mlp({.sizes = {400, 100, 50}, .seed = 4})->parameters()).equal(start));

  mlp->parameters()[0].detach().zero_();
  (*mlp).reset();
  REQUIRE(flat_copy(mlp->parameters()).equal(start));
}

TEST_CASE("An Mlp can be cloned, saved and loaded", "[mlp]") {
  const Classifier problem({6, 5, 3}, 7, Activation::kTanh, at::kFloat);
  const auto logits = problem.mlp->forward(problem.inputs);
  const Mlp clone = std::dynamic_pointer_cast<MlpImpl>(problem.mlp->clone());
  std::stringstream file;
  torch::save(problem.mlp, file);
  problem.mlp->parameters()[0].detach().zero_();

  Mlp loaded({.sizes = {6, 5, 3}, .activation = Activation::kTanh});
  torch::load(loaded, file);
  REQUIRE(loaded->forward(problem.inputs).equal(logits));
  REQUIRE(clone->forward(problem.inputs).equal(logits));
}

TEST_CASE("An Mlp refuses sizes and batches that do not fit", "[mlp]") {
  REQUIRE_THROWS_WITH(Mlp({.sizes = {4}}), ContainsSubstring("two or more"));
  REQUIRE_THROWS_WITH(Mlp({.sizes = {4, 0, 2}}), ContainsSubstring("[4, 0, 2]"));
  const Classifier problem({6, 5, 3}, 2);
  const auto& [mlp, x, y] = problem;
  REQUIRE_THROWS_WITH(mlp->cross_entropy(x.t(), y), ContainsSubstring("[examples, 6]"));
  REQUIRE_THROWS_WITH(mlp->cross_entropy(x.to(at::kFloat), y), ContainsSubstring("float"));
  REQUIRE_THROWS_WITH(mlp->cross_entropy(x, y.to(at::kInt)), ContainsSubstring("int64"));

  const auto objective = problem.objective();
  y[1] = 3;
  REQUIRE_THROWS_WITH(mlp->cross_entropy(x, y), ContainsSubstring("example 1 has 3"));
  REQUIRE_THROWS_WITH(Estimator(*mlp).estimate(objective), ContainsSubstring("example 1 has 3"));
}

}  // namespace fwdgrad::testing
