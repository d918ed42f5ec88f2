// The stock layers that docs/models.md names, each against backprop.
#include <map>

#include "support/stock_models.h"

namespace fwdgrad::testing {
namespace {

/// Puts a weight before `layer`, so that tangents come in through its input as well.
template <typename Layer, typename Forward>
StockModel behind_a_weight(const Layer& layer, at::IntArrayRef shape, const Forward& forward) {
  const auto module = std::make_shared<nn::Module>();
  const auto input = module->register_parameter("input", torch::randn(shape));
  module->register_module("layer", layer);
  module->to(at::kDouble);
  return {.module = module,
          .output = [=, held = Layer(layer)]() mutable { return forward(held, input); }};
}

template <typename Layer>
StockModel on_input(const Layer& layer, at::IntArrayRef shape) {
  return behind_a_weight(layer, shape, [](auto& self, const auto& x) { return self->forward(x); });
}

template <typename Layer>
StockModel on_sequence(const Layer& layer) {
  return behind_a_weight(layer, {5, 2, 4},
                         [](auto& self, const auto& x) { return std::get<0>(self->forward(x)); });
}

template <typename Function>
StockModel of_a_matrix(Function function) {
  return behind_a_weight(nn::Identity(), {4, 3},
                         [=](auto& /*layer*/, const auto& x) { return function(x); });
}

using LayerRows = std::map<std::string, std::vector<StockModel>>;

LayerRows batched_rows() {
  torch::manual_seed(3);
  const std::vector<int64_t> line{3, 4, 6};
  const std::vector<int64_t> image{3, 4, 6, 6};
  const std::vector<int64_t> volume{2, 4, 4, 4, 4};
  const auto twice = [](auto& self, const auto& x) { return self->forward(x, x); };
  const auto words = torch::tensor({{1, 4}, {1, 6}});
  return {
      {"linear",
       {on_input(nn::Linear(6, 2), line), behind_a_weight(nn::Bilinear(4, 4, 2), {3, 4}, twice)}},
      {"convolutions",
       {on_input(nn::Conv1d(4, 2, 3), line),
        on_input(nn::Conv2d(nn::Conv2dOptions(4, 2, 3).stride(2).padding(1).groups(2)), image),
        on_input(nn::Conv3d(4, 2, 3), volume), on_input(nn::ConvTranspose2d(4, 2, 3), image)}},
      {"pooling",
       {on_input(nn::MaxPool1d(2), line), on_input(nn::MaxPool2d(2), image),
        on_input(nn::MaxPool3d(2), volume), on_input(nn::AvgPool2d(2), image),
        on_input(nn::AdaptiveAvgPool2d(2), image), on_input(nn::AdaptiveMaxPool2d(2), image)}},
      {"norms",
       {on_input(nn::BatchNorm1d(4), line), on_input(nn::BatchNorm2d(4), image),
        on_input(nn::InstanceNorm2d(nn::InstanceNorm2dOptions(4).affine(true)), image),
        on_input(nn::GroupNorm(2, 4), image),
        on_input(nn::LayerNorm(nn::LayerNormOptions({6})), line)}},
      {"embedding",
       {behind_a_weight(nn::Embedding(7, 3), {3},
                        [=](auto& self, const auto& x) { return self->forward(words) * x; })}},
      {"dropout",
       {on_input(nn::Dropout(0.5), line), on_input(nn::Dropout2d(0.5), image),
        on_input(nn::AlphaDropout(0.5), line)}},
      {"activations",
       {on_input(nn::ReLU(), line), on_input(nn::GELU(), line), on_input(nn::SiLU(), line),
        on_input(nn::PReLU(), line), on_input(nn::Softmax(1), line)}},
      {"attention",
       {behind_a_weight(
            nn::MultiheadAttention(4, 2), {5, 2, 4},
            [](auto& self, const auto& x) { return std::get<0>(self->forward(x, x, x)); }),
        on_input(nn::TransformerEncoderLayer(
                     nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8)),
                 {5, 2, 4}),
        behind_a_weight(nn::TransformerDecoderLayer(
                            nn::TransformerDecoderLayerOptions(4, 2).dim_feedforward(8)),
                        {5, 2, 4}, twice),
        behind_a_weight(nn::Identity(), image,
                        [](auto& /*layer*/, const auto& x) {
                          return at::scaled_dot_product_attention(x, x, x);
                        })}},
      {"recurrent layers",
       {on_sequence(nn::RNN(4, 3)), on_sequence(nn::GRU(nn::GRUOptions(4, 3).bidirectional(true))),
        on_sequence(nn::LSTM(nn::LSTMOptions(4, 3).num_layers(2).dropout(0.5)))}},
      {"recurrent cells",
       {on_input(nn::RNNCell(4, 3), {2, 4}), on_input(nn::GRUCell(4, 3), {2, 4}),
        behind_a_weight(nn::LSTMCell(4, 3), {2, 4},
                        [](auto& self, const auto& x) { return std::get<0>(self->forward(x)); })}}};
}

enum class Taken : uint8_t { kBatched, kLooped, kUnsupported };

/// Requires that the slopes are backprop's, and are taken as `expected` says.
void require_taken(const StockModel& model, const Probe& probe, Taken expected) {
  Estimator estimator(*model.module, {.population = 3, .probe = probe});
  if (expected == Taken::kUnsupported) {
    REQUIRE_THROWS_WITH(estimator.estimate(model.loss()), ContainsSubstring("fwdgrad::Antithetic"));
    return;
  }
  const auto gradients = torch::autograd::grad({model.loss()()}, model.module->parameters());
  const auto slopes = estimator.directions()->project(detail::flatten_and_join(gradients));
  const auto estimate = estimator.estimate(model.loss());
  CAPTURE(estimate.loop_reason);
  REQUIRE(estimate.looped() == (expected == Taken::kLooped));
  // A central difference at a sigma of 1e-7 loses about 1e-16 / 1e-7 of the loss to rounding.
  REQUIRE(relative_gap(estimate.slopes, slopes) <
          (std::holds_alternative<Dual>(probe) ? 1e-10 : 1e-6));
}

constexpr Antithetic kFineDifference{.sigma = 1e-7};

struct Cube : torch::autograd::Function<Cube> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    return x.pow(3);
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    return {3 * context->get_saved_variables()[0].square() * gradients[0]};
  }
};

}  // namespace

TEST_CASE("Stock layers are batched, and match backprop with both probes", "[general][layers]") {
  for (const auto& [row, models] : batched_rows()) {
    for (size_t number = 0; number < models.size(); ++number) {
      DYNAMIC_SECTION(row << ' ' << number) {
        require_taken(models[number], Dual{}, Taken::kBatched);
        require_taken(models[number], kFineDifference, Taken::kBatched);
      }
    }
  }
}

TEST_CASE("Control flow on a value, or a shape that depends on one, is looped",
          "[general][layers]") {
  const auto model = GENERATE(
      of_a_matrix([](const at::Tensor& x) { return x.sum().item<double>() > 0 ? x : 2 * x; }),
      of_a_matrix([](const at::Tensor& x) { return x.masked_select(x > x.mean()); }));
  // A tangent does not change the value, so FG's members all take one branch.
  require_taken(model, Dual{}, Taken::kBatched);
  require_taken(model, kFineDifference, Taken::kLooped);
}

TEST_CASE("Members that disagree on whether two tensors are equal are looped",
          "[general][layers]") {
  const auto x = torch::zeros({1}, at::kDouble);
  const auto estimate = [&](bool batched) {
    return Estimator({x}, {.population = 8, .probe = Antithetic{}, .batched = batched})
        .estimate([&] { return x.equal(x.abs()) ? x.sum() : 3 * x.sum(); });
  };
  REQUIRE(estimate(true).looped());
  require_same_estimate(estimate(true), estimate(false), 1e-12);
}

TEST_CASE("Operators with no forward rule are for ES alone", "[general][layers]") {
  const auto words = torch::tensor({{1, 3}, {1, 0}});
  const auto model = GENERATE_COPY(
      of_a_matrix([](const at::Tensor& x) { return torch::cdist(x, x + 1, 3); }),
      behind_a_weight(nn::EmbeddingBag(7, 3), {3},
                      [=](auto& self, const auto& x) { return self->forward(words) * x; }));
  require_taken(model, Dual{}, Taken::kUnsupported);
  require_taken(model, kFineDifference, Taken::kBatched);
}

TEST_CASE("FG refuses a custom Function and harms nothing, and ES loops it", "[general][layers]") {
  const auto model = of_a_matrix([](const at::Tensor& x) { return Cube::apply(x); });
  const auto weight = model.module->parameters()[0];
  const auto before = weight.detach().clone();
  Estimator estimator(*model.module, {.population = 3});
  REQUIRE_THROWS_WITH(estimator.backward(model.loss()),
                      ContainsSubstring("Cube") && ContainsSubstring("fwdgrad::Antithetic"));
  REQUIRE(weight.equal(before));
  REQUIRE_FALSE(weight.grad().defined());
  REQUIRE(estimator.estimate([&] { return weight.sum(); }).failures() == 0);
  require_taken(model, kFineDifference, Taken::kLooped);
}

}  // namespace fwdgrad::testing
