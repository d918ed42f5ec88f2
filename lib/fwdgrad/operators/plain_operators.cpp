// Private LibTorch API: a dispatch key that it reserves for tests, and three of its inner
// operators.
#include "fwdgrad/operators/plain_operators.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <optional>
#include <tuple>

namespace fwdgrad::detail {
namespace {

using GateBias = std::optional<at::Tensor>;

at::Tensor biased_gates(const at::Tensor& gates, const GateBias& bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// Each cell takes the products of its weights with the input and with the hidden state. Its last
// result is scratch space for the fused backward pass, which plain operators do not need.

std::tuple<at::Tensor, at::Tensor, at::Tensor> plain_lstm_cell(const at::Tensor& from_input,
                                                               const at::Tensor& from_hidden,
                                                               const at::Tensor& cell,
                                                               const GateBias& input_bias,
                                                               const GateBias& hidden_bias) {
  // Input, forget, candidate and output.
  const auto gates =
      (biased_gates(from_input, input_bias) + biased_gates(from_hidden, hidden_bias)).chunk(4, 1);
  const auto next = (gates[1].sigmoid() * cell) + (gates[0].sigmoid() * gates[2].tanh());
  return {gates[3].sigmoid() * next.tanh(), next, at::Tensor()};
}

std::tuple<at::Tensor, at::Tensor> plain_gru_cell(const at::Tensor& from_input,
                                                  const at::Tensor& from_hidden,
                                                  const at::Tensor& hidden,
                                                  const GateBias& input_bias,
                                                  const GateBias& hidden_bias) {
  // Reset, update and candidate.
  const auto x = biased_gates(from_input, input_bias).chunk(3, 1);
  const auto h = biased_gates(from_hidden, hidden_bias).chunk(3, 1);
  const auto candidate = (x[2] + ((x[0] + h[0]).sigmoid() * h[2])).tanh();
  return {candidate + ((x[1] + h[1]).sigmoid() * (hidden - candidate)), at::Tensor()};
}

std::tuple<at::Tensor, at::Tensor> plain_dropout(const at::Tensor& input, double share,
                                                 std::optional<bool> training) {
  const double kept = training.value_or(true) ? 1 - share : 1;
  // Unlike empty_like, this has no dimension for the members.
  const auto mask = at::empty(input.sizes(), input.options().dtype(at::kBool)).bernoulli_(kept);
  return {input * mask * (kept == 0 ? 0 : 1 / kept), mask};
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericWrapper, library) {
  library.impl("_thnn_fused_lstm_cell", plain_lstm_cell);
  library.impl("_thnn_fused_gru_cell", plain_gru_cell);
  library.impl("native_dropout", plain_dropout);
}

}  // namespace
}  // namespace fwdgrad::detail
