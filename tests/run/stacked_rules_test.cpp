// The tuned path's own rules, against LibTorch's in a loop over the members.
#include <map>

#include "support/testing.h"

namespace fwdgrad::testing {
namespace {

/// `a` and `b` are perturbed, and `c` is not. All are `[2, 4, 3, 6]`.
using StackedExpression = at::Tensor (*)(const at::Tensor& a, const at::Tensor& b,
                                         const at::Tensor& c);
using Operand = const at::Tensor&;

at::Tensor labels_with_ignored() { return torch::tensor({2, -100, 0, 5, 5, -100}); }

at::Tensor hides_a_row() { return torch::tensor({{1, 0, 1}, {0, 0, 0}, {0, 1, 1}}).to(at::kBool); }

const std::map<std::string, StackedExpression> kStackedExpressions{
    {"sums", [](Operand a, Operand b, Operand c) { return (a + b).sub(c, 2) + c.add(a, 3) - 1; }},
    {"sums that broadcast",
     [](Operand a, Operand b, Operand c) { return (a[0][0] + c) * c.sub(b.sum(), 2) - b[0]; }},
    {"products", [](Operand a, Operand b, Operand c) { return a * b * c / 3 * -(c * a[0][0]); }},
    {"quotients", [](Operand a, Operand b, Operand c) { return (a[0] / c) + (c / (b + 9)); }},
    {"a scalar of another dtype",
     [](Operand a, Operand b, Operand c) { return (a.sum() * c.gt(0)) + c.gt(0).mul(b.mean()); }},
    {"a result that is written to",
     [](Operand a, Operand b, Operand c) {
       const auto product = a * b;
       return (product + c).mul_(b).tanh_() + product;
     }},
    {"activations",
     [](Operand a, Operand b, Operand /*c*/) {
       return at::gelu(a) + at::gelu(b, "tanh") + at::silu(a.mT()).mT() + at::mish(b) + at::elu(a) +
              at::softplus(b, 2) + a.tanh() + b.sigmoid() + a.relu();
     }},
    {"powers", [](Operand a, Operand b, Operand /*c*/) { return a.pow(3) + b.abs().pow(0.5); }},
    {"layer norms",
     [](Operand a, Operand b, Operand c) {
       return at::layer_norm(a, {6}, b[0][0][0], b[1][1][1]) + at::layer_norm(a, {3, 6}) +
              at::layer_norm(b.mT(), {3}, c[0][0].t()[0]).mT() + at::layer_norm(c, {6}, b[0][0][1]);
     }},
    {"batch norms",
     [](Operand a, Operand b, Operand c) {
       const auto of_channels = [](Operand values) { return values.flatten().slice(0, 0, 4); };
       const auto norm = [&](Operand input, Operand gain, Operand bias) {
         return at::batch_norm(input, gain, bias, of_channels(c), of_channels(c[1]).abs(),
                               /*training=*/false, 0.1, 1e-3, /*cudnn_enabled=*/false);
       };
       return norm(a, of_channels(b), of_channels(b[1])) + norm(a, of_channels(c), of_channels(c)) +
              norm(c, of_channels(b), of_channels(a)) + norm(b, {}, {});
     }},
    {"causal attention",
     [](Operand a, Operand b, Operand /*c*/) {
       return at::scaled_dot_product_attention(a, b, a * b, {}, 0, /*is_causal=*/true);
     }},
    {"attention with a row that is all hidden",
     [](Operand a, Operand b, Operand /*c*/) {
       return at::scaled_dot_product_attention(a, b, b, hides_a_row(), 0, false, /*scale=*/0.7);
     }},
    {"attention with a mask for each example",
     [](Operand a, Operand b, Operand c) {
       return at::scaled_dot_product_attention(a, b, b.slice(3, 1), c.slice(1, 3).slice(3, 3));
     }},
    {"attention to a constant memory, under a perturbed mask",
     [](Operand a, Operand b, Operand c) {
       return at::scaled_dot_product_attention(a, c, c) +
              at::scaled_dot_product_attention(a, a, a, b.slice(3, 3));
     }},
    {"grouped attention",
     [](Operand a, Operand b, Operand /*c*/) {
       return at::scaled_dot_product_attention(a, b.slice(1, 2), a.slice(1, 2), {}, 0, false, {},
                                               /*enable_gqa=*/true);
     }},
    {"attention whose key broadcasts",
     [](Operand a, Operand b, Operand /*c*/) {
       return at::scaled_dot_product_attention(a, b.slice(1, 3), a.slice(1, 3)) +
              at::scaled_dot_product_attention(b.slice(1, 3), a, a);
     }},
    {"cross-entropies",
     [](Operand a, Operand b, Operand c) {
       const auto labels = labels_with_ignored();
       const auto logits = a.view({-1, 6}).slice(0, 0, 6);
       return at::cross_entropy_loss(logits, labels) +
              at::cross_entropy_loss(logits.t(), labels, {}, at::Reduction::Sum) +
              at::cross_entropy_loss(logits * b.mean(), labels, {}, at::Reduction::None) +
              at::cross_entropy_loss(logits, labels, c[0][0][0].abs()) +
              at::cross_entropy_loss(logits, labels, {}, at::Reduction::Mean, -100, 0.1);
     }},
    {"convolutions with one stride, and as many channels as rows",
     [](Operand a, Operand b, Operand /*c*/) {
       const auto bias = b[0][0].t()[0];
       const auto weight = b.flatten().slice(0, 0, 12);
       return at::conv2d(a, weight.view({3, 4, 1, 1}), bias) +
              at::conv_transpose2d(a, weight.view({4, 3, 1, 1}), bias);
     }},
    {"empty attention",
     [](Operand a, Operand /*b*/, Operand /*c*/) {
       const auto none = a.slice(1, 0, 0);
       return a + at::scaled_dot_product_attention(none, none, none).sum();
     }},
    {"large weights",
     [](Operand a, Operand b, Operand c) {
       const auto weight = at::outer(a.flatten(), b.flatten()) / 12;
       const auto hidden = at::linear(c.view({1, 1, -1}), weight, a.flatten()).tanh();
       return weight.matmul(hidden.matmul(weight).mT());
     }},
    {"products of perturbed tensors",
     [](Operand a, Operand b, Operand c) {
       return at::addmm(b[0][0].slice(1, 3), a[0][0], b[1][1].t()) + a[0][0].matmul(c.mT()) +
              c[0][0].matmul(b[0][0][0]) + at::linear(c, a[1][1], b[0][0].t()[0]);
     }},
};

}  // namespace

TEST_CASE("Each rule on stacked tensors gives what a loop over the members gives", "[tuned]") {
  const auto& given = GENERATE(from_range(kStackedExpressions));
  const int probe = GENERATE(0, 1);
  CAPTURE(given.first, probe);
  torch::manual_seed(0);
  const auto a = torch::randn({2, 4, 3, 6}, at::kDouble);
  const auto b = torch::randn_like(a);
  const auto c = torch::randn_like(a);
  const auto estimate = [&](bool batched) {
    return Estimator({a, b}, {.population = 5, .probe = probe_number(probe), .batched = batched})
        .estimate([&] { return given.second(a, b, c).sin().sum(); });
  };
  const auto tuned = estimate(true);
  CAPTURE(tuned.loop_reason);
  REQUIRE_FALSE(tuned.looped());
  require_same_estimate(tuned, estimate(false), 1e-10);
}

TEST_CASE("A perturbed scalar does not widen a tensor of another dtype", "[tuned]") {
  const auto scalar = torch::ones({}, at::kDouble);
  Estimator({scalar}, {.population = 2, .probe = probe_number(GENERATE(0, 1))}).estimate([&] {
    const auto product = scalar * torch::ones({3});
    REQUIRE(product.scalar_type() == at::kFloat);
    return product.sum();
  });
}

}  // namespace fwdgrad::testing
