// A tiny causal language model in plain tensors, with a tied output layer.
#pragma once

#include <vector>

#include "support/testing.h"

namespace fwdgrad::testing {

/// It has a residual stream of width 8, into which two blocks write. One mixes tokens, and takes
/// them as the rows of one matrix, as GPT-2 does.
struct TokenModel {
  explicit TokenModel(at::ScalarType dtype = at::kDouble, int64_t words = 7) {
    torch::manual_seed(3);
    const auto weight = [&](at::IntArrayRef shape) {
      parameters.push_back(torch::randn(shape).div(3).to(dtype).requires_grad_());
      return parameters.back();
    };
    table = weight({words, 8});
    mixer = weight({8, 8});
    mixer_bias = weight({8});
    inner = weight({6, 8});
    outer = weight({8, 6});
    gain = weight({8});
    tokens = torch::randint(words, {3, 4}, at::kLong);
    labels = torch::randint(words, {3, 4}, at::kLong);
  }

  /// `[3, 4, words]`. `offset`, if given, is added to the stream's end.
  [[nodiscard]] at::Tensor logits(const at::Tensor& offset = {}) const {
    auto stream = at::embedding(table, tokens);
    const auto context = causal ? stream.cumsum(1) : stream + stream.flip(1);
    stream = stream + at::addmm(mixer_bias, context.flatten(0, 1), mixer).view_as(stream);
    const auto earlier = stream.cumsum(1).tanh();
    stream = stream + (at::linear(at::linear(earlier, inner).tanh(), outer) * 0.5);
    return at::linear(at::layer_norm(offset.defined() ? stream.sub(-offset) : stream, {8}, gain),
                      table);
  }

  /// `[3, 4]`.
  [[nodiscard]] at::Tensor losses(const at::Tensor& offset = {}) const {
    return -logits(offset).log_softmax(2).gather(2, labels.unsqueeze(2)).squeeze(2);
  }

  [[nodiscard]] Objective by_token() const {
    return [this] { return losses(); };
  }

  [[nodiscard]] at::Tensor gradient(const std::vector<at::Tensor>& tensors) const {
    return backprop([this] { return losses().mean(); }, tensors);
  }

  at::Tensor table;
  at::Tensor mixer;
  at::Tensor mixer_bias;
  at::Tensor inner;
  at::Tensor outer;
  at::Tensor gain;
  std::vector<at::Tensor> parameters;
  at::Tensor tokens;
  at::Tensor labels;
  bool causal = true;
};

}  // namespace fwdgrad::testing
