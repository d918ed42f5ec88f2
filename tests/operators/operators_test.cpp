// docs/operators.md: operators, on ordinary values and at their edges, against backprop.
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// A function of one 4 x 4 matrix, whose elements are of both signs.
struct Expression {
  std::string text;
  std::function<at::Tensor(const at::Tensor&)> of;
};

#define FWDGRAD_OF_X(...)                                                        \
  Expression {                                                                   \
    #__VA_ARGS__, [=](const at::Tensor& x) -> at::Tensor { return __VA_ARGS__; } \
  }

at::Tensor fixed_values(at::IntArrayRef shape) {
  const auto count = at::arange(c10::multiply_integers(shape), at::kDouble);
  return ((count + 1).square() * 0.7).sin().view(shape);
}

/// The expression, reduced to a loss with another weight for each element.
struct ExpressionLoss {
  Expression expression;
  at::Tensor x = (1.5 * fixed_values({4, 4})).requires_grad_();
  /// The weights of a layer that the expression uses.
  std::vector<at::Tensor> weights{};

  [[nodiscard]] std::vector<at::Tensor> parameters() const {
    auto all = weights;
    all.push_back(x);
    return all;
  }

  [[nodiscard]] at::Tensor operator()() const {
    torch::manual_seed(1);
    const auto y = expression.of(x);
    return (y * (2 + fixed_values(y.sizes()))).sum();
  }

  [[nodiscard]] Estimator estimator(const Probe& probe, bool batched) const {
    return Estimator(parameters(), {.population = 3, .probe = probe, .batched = batched});
  }
};

void require_slopes_of_backprop(const ExpressionLoss& loss) {
  const auto gradient = backprop(loss, loss.parameters());
  for (const bool batched : {true, false}) {
    auto estimator = loss.estimator(Dual{}, batched);
    const auto slopes = estimator.directions()->project(gradient);
    const auto estimate = estimator.estimate(loss);
    CAPTURE(batched, estimate.loop_reason);
    REQUIRE(estimate.looped() != batched);
    REQUIRE(relative_gap(estimate.loss, loss()) < 1e-12);
    REQUIRE(relative_gap(estimate.slopes, slopes) < 1e-10);
  }
}

void require_batched_es_equals_looped(const ExpressionLoss& loss, bool batches = true) {
  // One-sided differences also compare the members' losses with the unperturbed one.
  const OneSided probe{.sigma = 1e-3};
  const auto estimate = loss.estimator(probe, true).estimate(loss);
  CAPTURE(estimate.loop_reason);
  REQUIRE(estimate.looped() != batches);
  // Dividing by sigma turns a rounding error of 1e-16 into one of 1e-13.
  require_same_estimate(estimate, loss.estimator(probe, false).estimate(loss), 1e-10);
}

void require_right_with_both_probes(const std::vector<Expression>& expressions) {
  for (const auto& expression : expressions) {
    DYNAMIC_SECTION(expression.text) {
      require_slopes_of_backprop({.expression = expression});
      require_batched_es_equals_looped({.expression = expression});
    }
  }
}

/// Positive definite, but with tangents that are not symmetric.
at::Tensor definite(const at::Tensor& x) {
  const auto values = 1.5 * fixed_values({4, 4});
  return x + values.t() + (8 * at::eye(4, at::kDouble));
}

/// Exactly zero where `x` is positive, but with the tangent of `x` everywhere.
at::Tensor with_zeros(const at::Tensor& x) { return x - (1.5 * fixed_values({4, 4})).relu(); }

/// Runs `layer` over three packed sequences, of unsorted lengths, that are made from `x`.
template <typename Layer>
at::Tensor over_packed(Layer layer, const at::Tensor& x, bool batch_first) {
  const auto padded = at::stack({x, x.cos(), -x}, batch_first ? 0 : 1);
  const auto packed = nn::utils::rnn::pack_padded_sequence(padded, torch::tensor({2, 4, 1}),
                                                           batch_first, /*enforce_sorted=*/false);
  const auto output = std::get<0>(layer->forward_with_packed_input(packed));
  const auto [unpacked, lengths] =
      nn::utils::rnn::pad_packed_sequence(output, batch_first, /*padding_value=*/0.5, 5);
  return unpacked * lengths[0];
}

template <typename Layer>
Layer in_double(Layer layer) {
  layer->to(at::kDouble);
  return layer;
}

}  // namespace

TEST_CASE("Common operators match backprop, and batch rightly", "[general][operators]") {
  const auto c = fixed_values({4, 4}).t().contiguous();
  const auto index = torch::tensor({2, 0, 2, 3});
  const auto grid = (c.abs() * 3.9).to(at::kLong);
  require_right_with_both_probes({
      FWDGRAD_OF_X((x * x.t()) + (x / (3 + x.t())) - x.pow(2) + x.pow(3)),
      FWDGRAD_OF_X(x.exp() + x.expm1() + x.sin() + x.cos() + x.tanh() + x.sigmoid() + x.erf()),
      FWDGRAD_OF_X(at::softplus(x) + at::elu(x) + at::mish(x) + at::log_sigmoid(40 * x)),
      FWDGRAD_OF_X(at::hardtanh(x) + at::hardswish(3 * x) + at::leaky_relu(with_zeros(x))),
      FWDGRAD_OF_X(with_zeros(x).abs() + with_zeros(x).relu() + with_zeros(x).clamp(0, 1)),
      FWDGRAD_OF_X(with_zeros(x).maximum(0 * c) + with_zeros(x).amax(0) + x.max()),
      FWDGRAD_OF_X(x.softmax(0) + (400 * x).log_softmax(1) + (400 * x).logsumexp(0)),
      FWDGRAD_OF_X((x.masked_fill(at::eye(4, at::kBool), -INFINITY) * 2 / 3).softmax(1)),
      FWDGRAD_OF_X(x.mean(0) + x.var(1) + x.std(0) + x.norm(2, 1) + at::linalg_vector_norm(x, 1)),
      FWDGRAD_OF_X(x.cumsum(0) + with_zeros(x).cumprod(1) + with_zeros(x).prod(0)),
      FWDGRAD_OF_X(std::get<0>(x.sort(1)) + std::get<0>(x.topk(1, 0)) + x.median()),
      FWDGRAD_OF_X(at::cat({x.flip(0), x.roll(1, 1), x.tril(), x.diag().diag(), x.repeat({2, 1})})),
      FWDGRAD_OF_X(x.index_select(0, index) + x.gather(1, grid) + x.index({index})),
      FWDGRAD_OF_X(c.index_add(0, index, x) + c.scatter_add(1, grid, x) + at::where(c > 0, x, c)),
      FWDGRAD_OF_X(x.scatter_reduce(0, grid, x.t(), "mean", false)),
      FWDGRAD_OF_X(with_zeros(x).scatter_reduce(0, grid, with_zeros(x).t(), "amax")),
      FWDGRAD_OF_X(x.mm(x) + at::einsum("ij,kj->ik", {x, c}) + at::outer(x[0], x[1])),
      FWDGRAD_OF_X(x.inverse() + at::linalg_solve(x, c) + at::linalg_matrix_exp(x)),
      FWDGRAD_OF_X(at::linalg_svdvals(x) + definite(x).logdet() + std::get<1>(at::linalg_qr(x))),
      FWDGRAD_OF_X(at::cross_entropy_loss(x, index, {}, at::Reduction::Mean, 0, 0.1)),
      FWDGRAD_OF_X(at::mse_loss(x, c) + at::l1_loss(x, c) + at::huber_loss(x, c)),
      FWDGRAD_OF_X(at::binary_cross_entropy_with_logits(800 * x, c.abs())),
      FWDGRAD_OF_X(at::kl_div(x.log_softmax(1), c.relu()) + at::cosine_similarity(x, c)),
      FWDGRAD_OF_X(at::upsample_bilinear2d(x.view({1, 1, 4, 4}), {5, 7}, false)),
      FWDGRAD_OF_X(at::view_as_real(at::fft_rfft(x))),
  });
}

TEST_CASE("A zero tangent stays zero where the derivative is infinite", "[general][operators]") {
  const auto c = fixed_values({4, 4}).t().contiguous();
  require_right_with_both_probes({
      FWDGRAD_OF_X(x.relu().sqrt() + x.relu().pow(0.3) + x.relu().float_power(0.5)),
      FWDGRAD_OF_X(x.clamp(0, 9).sqrt_() + x.clamp(0, 9).pow_(0.3)),
      FWDGRAD_OF_X(x.relu().sqrt().clone().view(-1).mul_(2)),
      FWDGRAD_OF_X(x.clamp(-1, 1).acos() + x.clamp(-1, 1).arcsin() + x.clamp_min(1).acosh()),
      FWDGRAD_OF_X(x.clamp(-1, 1).atanh().tanh() + x.clamp(0, 1).logit().sigmoid()),
      FWDGRAD_OF_X(x.relu().log().exp() + (-x.relu().rsqrt()).exp() + at::special_entr(x.relu())),
      FWDGRAD_OF_X(x.relu().pow(x[0][0].sigmoid())),
      FWDGRAD_OF_X(x.relu().hypot(x[0].relu()) + x.relu().xlogy(x.relu())),
      FWDGRAD_OF_X(at::kl_div(x.t().log_softmax(1), x.relu())),
      FWDGRAD_OF_X(x.relu().atan2(x.t().relu())),
      FWDGRAD_OF_X(at::binary_cross_entropy(x.clamp(0, 1), c.abs())),
      FWDGRAD_OF_X(at::binary_cross_entropy(x.sigmoid(), x.t().sigmoid(), c[0].abs(), 0)),
  });
}

TEST_CASE("A saturated sigmoid does not spoil binary cross-entropy", "[general][operators]") {
  const auto labels = (fixed_values({4, 4}).t() > 0).to(at::kDouble);
  require_slopes_of_backprop(
      {.expression = FWDGRAD_OF_X(at::binary_cross_entropy((x + (50 * labels.t())).sigmoid(),
                                                           labels, {}, at::Reduction::Sum))});
}

TEST_CASE("A slope that really is infinite still fails", "[general][operators]") {
  const ExpressionLoss loss{.expression = FWDGRAD_OF_X((x - x.detach()).sqrt())};
  REQUIRE(loss.estimator(Dual{}, GENERATE(true, false)).estimate(loss).failures() == 3);
}

TEST_CASE("Our own rules match backprop, and batch rightly", "[general][operators]") {
  const auto c = fixed_values({4, 4}).t().contiguous();
  const auto grid = (c.abs() * 3.9).to(at::kLong);
  const auto ramp = torch::tensor({0., -HUGE_VAL, 35., 900.}, at::kDouble);
  require_right_with_both_probes({
      FWDGRAD_OF_X((x + ramp).logcumsumexp(1) - ramp.relu()),
      FWDGRAD_OF_X(x.logcumsumexp(0) + x[0][0].logcumsumexp(0)),
      FWDGRAD_OF_X(at::linalg_cholesky(definite(x)) + at::linalg_cholesky(definite(x), true)),
      FWDGRAD_OF_X(std::get<0>(at::linalg_cholesky_ex(definite(x)))),
      FWDGRAD_OF_X(std::get<1>(at::linalg_eigh(definite(x))).square()),
      FWDGRAD_OF_X(at::linalg_eigvalsh(definite(x), "U")),
      FWDGRAD_OF_X(definite(x).tril().cholesky_inverse()),
      FWDGRAD_OF_X(definite(x).cholesky_inverse(/*upper=*/true)),
      FWDGRAD_OF_X(std::get<0>(at::triangular_solve(x, definite(x), true, /*transpose=*/true))),
      FWDGRAD_OF_X(std::get<0>(at::triangular_solve(c, x, false, false, /*unitriangular=*/true))),
      FWDGRAD_OF_X(x.scatter_reduce(0, grid, x.t(), "prod")),
      FWDGRAD_OF_X(c.scatter_reduce(1, grid, with_zeros(x), "prod", /*include_self=*/false)),
      FWDGRAD_OF_X(with_zeros(x).scatter_reduce(0, grid, with_zeros(x).t(), "prod")),
      FWDGRAD_OF_X(at::prelu(with_zeros(x), x[1]) + at::prelu(with_zeros(x)[0], c[0][0])),
      FWDGRAD_OF_X(x.norm() + x.norm(1) + x.norm(HUGE_VAL) + x.norm(3, at::kDouble)),
      FWDGRAD_OF_X(at::norm_except_dim(x, 2, -1) + at::norm_except_dim(x, 2, 1)),
      FWDGRAD_OF_X(at::_weight_norm(x, x.sum(1, true), 0) + at::_weight_norm(c, x.sum(0, true), 1)),
      FWDGRAD_OF_X(at::_weight_norm(x, x[0][0], -1)),
      FWDGRAD_OF_X(x[0][0].roll(1) * x[1][1]),
      FWDGRAD_OF_X(c[0][0].index_fill(0, torch::tensor({0}), x[1][2])),
      FWDGRAD_OF_X(at::mse_loss(x, c[0][0]) + at::huber_loss(x, c[0]) +
                   at::smooth_l1_loss(x, c[1])),
      FWDGRAD_OF_X(x * at::normal(c[0], c.abs())),
  });
}

TEST_CASE("In-place operators take our rules too", "[general][operators]") {
  const auto grid = (fixed_values({4, 4}).t().abs() * 3.9).to(at::kLong);
  const ExpressionLoss in_place{
      .expression = FWDGRAD_OF_X(x.clone().scatter_reduce_(0, grid, x.t(), "prod"))};
  // LibTorch's backward pass needs the tensor that the in-place operator overwrites.
  const ExpressionLoss copying{.expression =
                                   FWDGRAD_OF_X(x.scatter_reduce(0, grid, x.t(), "prod"))};
  const bool batched = GENERATE(true, false);
  require_same_estimate(in_place.estimator(Dual{}, batched).estimate(in_place),
                        copying.estimator(Dual{}, batched).estimate(copying), 1e-14);
}

TEST_CASE("Operators that LibTorch batches wrongly are looped", "[general][operators]") {
  const auto expression =
      GENERATE(FWDGRAD_OF_X(x * (x > 0).all(at::IntArrayRef{})), FWDGRAD_OF_X(x + at::uniform(x)),
               FWDGRAD_OF_X(at::binary_cross_entropy(x.sigmoid(), x[0][0].sigmoid())),
               FWDGRAD_OF_X(at::logspace(x[0][0], x[1][1], 3, 2.0, at::kDouble)));
  CAPTURE(expression.text);
  require_batched_es_equals_looped({.expression = expression}, /*batches=*/false);
}

TEST_CASE("Packed sequences match backprop, and batch rightly", "[general][operators]") {
  torch::manual_seed(3);
  const bool batch_first = GENERATE(true, false);
  const auto require_right = [=](const auto& layer) {
    CAPTURE(layer->name(), batch_first);
    const ExpressionLoss loss{.expression = FWDGRAD_OF_X(over_packed(layer, x, batch_first)),
                              .weights = layer->parameters()};
    require_slopes_of_backprop(loss);
    require_batched_es_equals_looped(loss);
  };
  require_right(in_double(nn::LSTM(nn::LSTMOptions(4, 3).num_layers(2).bidirectional(true))));
  require_right(in_double(nn::GRU(4, 3)));
  require_right(in_double(nn::RNN(4, 3)));
}

TEST_CASE("The transformer's fused operators compute what its modules do", "[general][operators]") {
  torch::manual_seed(3);
  auto layer = in_double(nn::TransformerEncoderLayer(
      nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8).dropout(0)));
  for (const auto& parameter : layer->parameters()) {
    parameter.detach().add_(torch::randn_like(parameter), 0.3);
  }
  auto& attention = layer->self_attn;
  const auto input = fixed_values({2, 3, 4});
  const auto sequence = input.transpose(0, 1);

  // The modules take a padding mask apart from the other kind. The operators take one, and its
  // type.
  const auto kind = GENERATE(as<std::string>{}, "none", "float", "Boolean", "padding");
  const bool whole_layer = GENERATE(true, false);
  const bool batched = GENERATE(true, false);
  CAPTURE(kind, whole_layer, batched);
  at::Tensor mask;
  at::Tensor padding;
  std::optional<at::Tensor> merged;
  if (kind == "padding") {
    merged = padding = torch::tensor({{false, false, true}, {true, false, false}});
  } else if (kind != "none") {
    // The C++ modules add any mask, so they get minus infinity for true.
    mask =
        kind == "float" ? fixed_values({3, 3}) : at::full({3, 3}, -HUGE_VAL, at::kDouble).triu(1);
    merged = (kind == "float" ? mask : mask.isinf()).expand({2, 2, 3, 3});
  }
  const int64_t type = kind == "padding" ? 1 : 2;

  const auto by_modules = [&] {
    if (whole_layer) {
      return layer(sequence, mask, padding).sin().sum();
    }
    const auto [output, weights] = attention(sequence, sequence, sequence, padding, true, mask);
    return output.sin().sum() + weights.sin().sum();
  };
  const auto fused = [&] {
    const auto& out = attention->out_proj;
    if (whole_layer) {
      return at::_transformer_encoder_layer_fwd(
                 input, 4, 2, attention->in_proj_weight, attention->in_proj_bias, out->weight,
                 out->bias, false, false, 1e-5, layer->norm1->weight, layer->norm1->bias,
                 layer->norm2->weight, layer->norm2->bias, layer->linear1->weight,
                 layer->linear1->bias, layer->linear2->weight, layer->linear2->bias, merged, type)
          .sin()
          .sum();
    }
    const auto [output, weights] = at::_native_multi_head_attention(
        input, input, input, 4, 2, attention->in_proj_weight, attention->in_proj_bias, out->weight,
        out->bias, merged, true, true, type);
    return output.sin().sum() + weights.sin().sum();
  };
  for (const auto& probe : {probe_number(0), probe_number(1)}) {
    const EstimatorOptions options{.population = 3, .probe = probe, .batched = batched};
    const auto estimate = Estimator(*layer, options).estimate(fused);
    REQUIRE(estimate.looped() != batched);
    require_same_estimate(estimate, Estimator(*layer, options).estimate(by_modules), 1e-10);
  }
}

TEST_CASE("An encoder is kept from nesting its input", "[general][operators]") {
  const auto kept = torch::tensor({{true, true, false, false}});
  const ExpressionLoss asks{
      .expression = FWDGRAD_OF_X(
          at::_nested_tensor_from_mask_left_aligned(x.unsqueeze(0), kept) ? 0 * x : x)};
  REQUIRE(asks().item<double>() == 0);
  REQUIRE(asks.estimator(Dual{}, true).estimate(asks).loss.item<double>() != 0);

  const ExpressionLoss nests{.expression =
                                 FWDGRAD_OF_X(at::_nested_tensor_from_mask(x.unsqueeze(0), kept))};
  REQUIRE_THROWS_WITH(nests.estimator(probe_number(GENERATE(0, 1)), true).estimate(nests),
                      ContainsSubstring("_nested_tensor_from_mask") &&
                          ContainsSubstring("enable_nested_tensor=False"));
}

TEST_CASE("The determinant of one element has that element's slope, also at zero", "[operators]") {
  // Backprop is no reference here, because in LibTorch 2.11 it gives zero at zero.
  const ExpressionLoss determinant{.expression =
                                       FWDGRAD_OF_X(with_zeros(x).view({16, 1, 1}).det())};
  const ExpressionLoss element{.expression = FWDGRAD_OF_X(with_zeros(x).view({16}))};
  const bool batched = GENERATE(true, false);
  require_same_estimate(determinant.estimator(Dual{}, batched).estimate(determinant),
                        element.estimator(Dual{}, batched).estimate(element), 1e-12);
}

#undef FWDGRAD_OF_X

}  // namespace fwdgrad::testing
