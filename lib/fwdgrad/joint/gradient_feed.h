// Where a joint method's gradients come from.
#pragma once

#include <functional>
#include <utility>

#include "fwdgrad/core/objective.h"
#include "fwdgrad/runtime/archive.h"

namespace fwdgrad {

class Estimator;

namespace optim {

/// Backprop by default. Pass an `Estimator` in its place for a run with no backward pass.
class GradientFeed {
 public:
  /// Adds the objective's gradient to each parameter's `.grad`, and returns the loss.
  using Function = std::function<at::Tensor(const Objective&)>;

  GradientFeed() = default;
  /// The estimator must outlive the method, whose saved files then include it.
  GradientFeed(Estimator& estimator) : estimator_(&estimator) {}
  /// For a gradient in closed form, or with clipping. Any state that it has is neither saved nor
  /// put back after a look-ahead.
  explicit GradientFeed(Function function) : function_(std::move(function)) {}

  [[nodiscard]] bool is_backprop() const { return estimator_ == nullptr && !function_; }

  [[nodiscard]] bool is_estimator() const { return estimator_ != nullptr; }

  /// Does what a `Function` does.
  [[nodiscard]] at::Tensor backward(const Objective& objective) const;

  void save(torch::serialize::OutputArchive& archive) const;
  void load(torch::serialize::InputArchive& archive) const;

 private:
  Estimator* estimator_ = nullptr;
  Function function_;
};

}  // namespace optim
}  // namespace fwdgrad
