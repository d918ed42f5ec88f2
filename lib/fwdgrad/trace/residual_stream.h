// Finds a network's residual stream: the last sum that a run forms of three or more layers'
// outputs, or else the one with the most terms. All that follows the stream's last addition is the
// head.
#pragma once

#include <cstdint>
#include <map>

#include "fwdgrad/trace/head_shortcuts.h"
#include "fwdgrad/trace/trace.h"

namespace fwdgrad::detail {

/// Describes the latest run that it was a tap of.
class ResidualStream final : public Tap {
 public:
  /// The end is known only once a run is over, but the head's graph must be recorded from there.
  /// So a run records from the addition number `expected_end`, where the one before it ended.
  /// `trace` must see each operator first.
  ResidualStream(const Trace& trace, int64_t& expected_end)
      : trace_(trace), expected_end_(expected_end) {}

  void start() override;
  void finish() override;
  void see(const Call& call) override;

  [[nodiscard]] bool exists() const { return !writers_.empty(); }
  /// Whether the run recorded the head's graph. If it did not, the next will.
  [[nodiscard]] bool recorded_head() const { return !offsets_.empty(); }

  /// BACKPROPAGATES the sum of the run's `losses` through the head. It can be called once.
  void backpropagate(const at::Tensor& losses);

  /// After that, whether `use` is a linear layer that writes into the stream.
  [[nodiscard]] bool takes(const LayerUse& use) const;
  /// Whether it is that, or a linear layer of the head.
  [[nodiscard]] bool covers(const LayerUse& use) const;
  /// For such a use, returns `scale` times the gradient in its output. That is exact in the head,
  /// and otherwise taken from the stream's end.
  [[nodiscard]] at::Tensor gradient(const LayerUse& use, double scale) const;

 private:
  /// How a product's output enters a sum.
  struct Term {
    double factor = 1;
    /// A further factor for each channel, if it is defined.
    at::Tensor gain{};
  };
  /// By the products' numbers, which are as in `LayerUse`.
  using Terms = std::map<int64_t, Term>;

  /// Stands for the stream's end among the numbers of products.
  static constexpr int64_t kEnd = -1;

  /// The terms of `value` times `factor`, if it is a tensor with as many values as `result`.
  Terms terms_of(const c10::IValue& value, const at::Tensor& result, double factor = 1);
  void see_multiplication(const Call& call);
  void see_addition(const Call& call);
  /// Adds zeros that require a gradient to `result`, and keeps them under `number`.
  void watch(int64_t number, const at::Tensor& result);

  const Trace& trace_;
  int64_t& expected_end_;
  HeadShortcuts shortcuts_;
  TensorNotes<Terms> sums_;
  /// The products that write into the stream.
  Terms writers_;
  int64_t additions_ = 0;
  int64_t end_ = -1;
  /// For the stream's end and for the head's layers.
  std::map<int64_t, at::Tensor> offsets_;
  std::map<int64_t, at::Tensor> gradients_;
};

}  // namespace fwdgrad::detail
