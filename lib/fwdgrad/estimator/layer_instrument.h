// Activation perturbation on the torch backend. The variables are offsets, all zero, that are added
// to the outputs of the linear layers and convolutions that the closure runs.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "fwdgrad/backends/torch/closure_meter.h"
#include "fwdgrad/backends/torch/layers.h"
#include "fwdgrad/estimator/instrument.h"

namespace fwdgrad::detail {

class LayerInstrument final : public Instrument {
 public:
  explicit LayerInstrument(const Task& task);

  Measurement measure(const Directions& directions, const Stencil& stencil,
                      const Adder& add) override;
  [[nodiscard]] std::optional<double> variance(const at::Tensor& /*r*/, double /*u*/,
                                               double /*v*/) const override {
    return std::nullopt;
  }

 protected:
  GuessContext view() override;
  at::Tensor loss_at(const at::Tensor& position) override;
  std::vector<at::Tensor> to_parameters(std::vector<at::Tensor> gradients) override;

 private:
  /// Runs the closure once to find its layers, and returns what `losses` does.
  at::Tensor find_layers();
  /// Each example's loss, or the one loss that the closure returns.
  [[nodiscard]] at::Tensor losses() const;
  [[nodiscard]] Closure mean_loss() const;
  /// Whether each row of every layer's output reaches only the loss in the same place.
  bool examples_are_apart(const at::Tensor& clean);
  /// Reports the parameters that are not just layers'.
  void find_other_parameters();
  /// Estimates their gradients from noise on their values.
  void estimate_other_parameters(std::vector<at::Tensor>& gradients);

  LayerFinder finder_;
  /// The readout's, if there is one.
  at::Tensor outputs_;
  /// If examples are apart, those whose loss is finite.
  at::Tensor sound_;
  std::vector<at::Tensor> offsets_;
  std::optional<OffsetAdder> adder_;
  std::unique_ptr<ClosureMeter> meter_;
};

}  // namespace fwdgrad::detail
