#include "support/layered_models.h"

#include <map>

namespace fwdgrad::testing {
namespace {

/// Makes random tensors, and keeps a list of those that are parameters.
struct Workbench {
  at::Device device;
  std::vector<at::Tensor> parameters{};

  [[nodiscard]] at::Tensor data(at::IntArrayRef shape) const {
    return torch::randn(shape, at::kDouble).to(device);
  }
  at::Tensor weight(at::IntArrayRef shape) {
    return parameters.emplace_back(data(shape).mul(0.15).requires_grad_());
  }
  /// Four sequences, with repeated tokens and the padding token 0.
  [[nodiscard]] at::Tensor tokens() const {
    return torch::tensor({{7, 3, 0}, {3, 41, 9}, {12, 0, 0}, {59, 7, 7}}).to(device);
  }
};

using Outputs = std::function<at::Tensor()>;

struct Recipe {
  std::string offsets;
  Outputs (*make)(Workbench&);
};

Outputs products_either_way(Workbench& bench) {
  const auto x = bench.data({4, 48});
  const auto by_addmm = bench.weight({48, 40});
  const auto bias = bench.weight({40});
  const auto on_right = bench.weight({40, 36});
  const auto on_left = bench.weight({44, 36});
  const auto transposed = bench.weight({44, 32});
  return [=] {
    const auto hidden = at::addmm(bias, x, by_addmm).tanh().matmul(on_right).tanh();
    return transposed.t().mm(on_left.matmul(hidden.t()).tanh()).t();
  };
}

// As `nn::Linear` calls them, on a matrix and on sequences. Some rows are padding.
Outputs linear_layers(Workbench& bench) {
  const auto x = bench.data({4, 2, 48});
  x[1][1].zero_();
  x[3][1].zero_();
  const auto first = bench.weight({64, 48});
  const auto first_bias = bench.weight({64});
  const auto second = bench.weight({30, 128});
  const auto second_bias = bench.weight({30});
  return [=] {
    const auto hidden = nn::functional::linear(x, first, first_bias).relu_();
    return nn::functional::linear(hidden.flatten(1), second, second_bias);
  };
}

Outputs tied_weights(Workbench& bench) {
  const auto table = bench.weight({60, 40});
  return [table, tokens = bench.tokens()] {
    return at::linear(at::embedding(table, tokens, /*padding_idx=*/0).tanh().sum(1), table);
  };
}

Outputs two_lookups(Workbench& bench) {
  const auto table = bench.weight({60, 40});
  return [table, tokens = bench.tokens()] {
    return at::embedding(table, tokens, 0) * at::embedding(table, tokens.flip(0), 0).exp();
  };
}

Outputs layer_run_twice(Workbench& bench) {
  const auto x = bench.data({4, 48});
  const auto weight = bench.weight({48, 48});
  return [=] { return x.mm(weight.t()).tanh().mm(weight.t()); };
}

Outputs both_ways_round(Workbench& bench) {
  const auto x = bench.data({4, 48});
  const auto first = bench.weight({48, 48});
  const auto shared = bench.weight({40, 48});
  return [=] { return at::linear(at::linear(x, first).tanh(), shared).tanh().mm(shared); };
}

Outputs weight_in_penalty(Workbench& bench) {
  const auto x = bench.data({4, 48});
  const auto first = bench.weight({40, 48});
  const auto second = bench.weight({32, 40});
  return
      [=] { return at::linear(at::linear(x, first).tanh(), second) + second.t().square().mean(); };
}

Outputs low_rank_adapter(Workbench& bench) {
  const auto x = bench.data({4, 96});
  const auto frozen = bench.data({96, 96}).mul(0.1);
  const auto down = bench.weight({16, 96});
  const auto up = bench.weight({96, 2});
  return [=] {
    const auto adapted = at::linear(at::linear(x, down).unflatten(1, {8, 2}).sum(1), up);
    return at::linear((at::linear(x, frozen) + adapted).tanh(), frozen);
  };
}

// The query has one input, and the key and the value share another.
Outputs packed_projections(Workbench& bench) {
  const auto x = bench.data({4, 2, 48});
  const auto memory = bench.data({4, 3, 48});
  const auto packed = bench.weight({144, 48});
  return [=] {
    const auto parts = packed.chunk(3);
    return at::scaled_dot_product_attention(at::linear(x, parts[0]).unsqueeze(1),
                                            at::linear(memory, parts[1]).unsqueeze(1),
                                            at::linear(memory, parts[2]).unsqueeze(1));
  };
}

Outputs convolutions(Workbench& bench) {
  const auto images = bench.data({4, 8, 3, 4});
  const auto strided = bench.weight({24, 8, 3, 3});
  const auto bias = bench.weight({24});
  const auto uneven = bench.weight({20, 24, 2});
  const auto grouped = bench.weight({8, 10, 1, 1});
  return [=] {
    const auto hidden = at::conv2d(images, strided, bias, /*stride=*/2, /*padding=*/1).tanh();
    const auto sequence = at::conv1d(hidden.flatten(2), uneven, {}, 1, "same", /*dilation=*/3);
    return at::conv2d(sequence.tanh().unsqueeze(2), grouped, {}, 1, at::IntArrayRef{0}, 1, 2);
  };
}

Outputs columns_of_weight(Workbench& bench) {
  const auto x = bench.data({4, 48});
  const auto first = bench.weight({40, 48});
  const auto second = bench.weight({32, 50});
  return [=] { return at::linear(at::linear(x, first).tanh(), second.narrow(1, 5, 40)); };
}

Outputs recurrent_layer(Workbench& bench) {
  const auto x = bench.data({4, 2, 48});
  const auto first = bench.weight({40, 48});
  const std::vector cell{bench.weight({24, 40}), bench.weight({24, 8})};
  return [=] {
    return std::get<0>(at::gru(at::linear(x, first), x.new_zeros({1, 4, 8}), cell,
                               /*has_biases=*/false, 1, 0, false, false, /*batch_first=*/true));
  };
}

const std::map<std::string, Recipe>& layered_recipes() {
  static const std::map<std::string, Recipe> recipes{
      {"products either way round", {.offsets = "a-fff", .make = products_either_way}},
      {"linear layers", {.offsets = "a-f-", .make = linear_layers}},
      {"tied weights", {.offsets = "f", .make = tied_weights}},
      {"two lookups", {.offsets = "a", .make = two_lookups}},
      {"a layer that runs twice", {.offsets = "f", .make = layer_run_twice}},
      {"a weight both ways round", {.offsets = "al", .make = both_ways_round}},
      {"a weight in a penalty", {.offsets = "a-", .make = weight_in_penalty}},
      {"LoRA", {.offsets = "al", .make = low_rank_adapter}},
      {"packed projections", {.offsets = "a", .make = packed_projections}},
      {"convolutions", {.offsets = "a-fl", .make = convolutions}},
      {"columns of a weight", {.offsets = "a-", .make = columns_of_weight}},
      {"a recurrent layer", {.offsets = "aFF", .make = recurrent_layer}},
  };
  return recipes;
}

}  // namespace

const std::vector<std::string>& layered_model_names() {
  static const auto names = [] {
    std::vector<std::string> all;
    for (const auto& [name, recipe] : layered_recipes()) {
      all.push_back(name);
    }
    return all;
  }();
  return names;
}

LayeredModel layered_model(const std::string& name, at::Device device) {
  torch::manual_seed(3);
  Workbench bench{.device = device};
  const Recipe& recipe = layered_recipes().at(name);
  auto outputs = recipe.make(bench);
  return {.parameters = bench.parameters, .outputs = std::move(outputs), .offsets = recipe.offsets};
}

}  // namespace fwdgrad::testing
