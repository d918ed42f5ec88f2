// Unmodified torch::nn modules, each with a loss.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "support/testing.h"

namespace fwdgrad::testing {

inline const std::vector<std::string> kStockModels = {
    "convolution", "norms", "dropout", "embedding", "GRU", "LSTM", "transformer", "attention"};

struct StockModel {
  std::shared_ptr<nn::Module> module;
  std::function<at::Tensor()> output;

  /// Seeded, so that every call has the same dropout masks.
  [[nodiscard]] Objective loss() const {
    return [output = output] {
      torch::manual_seed(5);
      return output().sin().sum();
    };
  }
};

inline StockModel stock_model(const std::string& name, at::TensorOptions options = at::kDouble) {
  torch::manual_seed(3);
  const auto images = torch::randn({3, 2, 6, 6}).to(options);
  const auto sequence = torch::randn({5, 2, 4}).to(options);
  const auto with = [&](auto module, const auto& forward) {
    module->to(images.device(), images.scalar_type());
    return StockModel{.module = module.ptr(), .output = [=]() mutable { return forward(module); }};
  };
  const auto on = [](const at::Tensor& input) {
    return [input](auto& module) { return module->forward(input); };
  };
  const auto first_output = [=](auto& module) { return std::get<0>(module->forward(sequence)); };

  if (name == "convolution") {
    return with(
        nn::Sequential(nn::Conv2d(2, 3, 3), nn::MaxPool2d(2), nn::Flatten(), nn::Linear(12, 2)),
        on(images));
  }
  if (name == "norms") {
    return with(nn::Sequential(nn::Conv2d(2, 4, 1), nn::BatchNorm2d(4), nn::GroupNorm(2, 4),
                               nn::LayerNorm(nn::LayerNormOptions({6}))),
                on(images));
  }
  if (name == "dropout") {
    return with(nn::Sequential(nn::Linear(4, 8), nn::Dropout(0.5), nn::Linear(8, 2)), on(sequence));
  }
  if (name == "embedding") {
    return with(nn::Embedding(7, 3), on(torch::tensor({1, 4, 1, 6}).to(images.device())));
  }
  if (name == "GRU") {
    return with(nn::GRU(4, 3), first_output);
  }
  if (name == "LSTM") {
    return with(nn::LSTM(4, 3), first_output);
  }
  if (name == "transformer") {
    return with(nn::TransformerEncoderLayer(
                    nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(6).dropout(0)),
                on(sequence));
  }
  REQUIRE(name == "attention");
  return with(nn::Linear(6, 8), [=](auto& module) {
    const auto values = module->forward(images);
    return at::scaled_dot_product_attention(values, values, values);
  });
}

}  // namespace fwdgrad::testing
