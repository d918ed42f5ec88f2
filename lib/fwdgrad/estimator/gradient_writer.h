// The last stage of a step: where each parameter's gradient goes.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

/// Puts gradients into an estimate. In a lean step it takes SGD's step along them instead, a block
/// of rows at a time, so that no gradient is held whole.
class GradientWriter {
 public:
  /// `estimate` must already hold what was measured.
  GradientWriter(const Task& task, PaddingRows padding, Estimate& estimate)
      : task_(task),
        padding_(std::move(padding)),
        estimate_(estimate),
        written_(task.parameters.size()) {
    estimate.gradients.resize(task.rates ? 0 : task.parameters.size());
  }

  /// Takes the gradient of the parameter in `place`, and may change its values. As in backprop, the
  /// gradient first passes through the parameter's hooks.
  void write(size_t place, LazyTensor gradient);

  /// Takes the gradients of all parameters.
  void write(const std::vector<LazyTensor>& gradients) {
    for (size_t place = 0; place < gradients.size(); ++place) {
      write(place, gradients[place]);
    }
  }

  /// Notes the parameters that got no gradient in the estimate.
  void finish();

 private:
  [[nodiscard]] at::Tensor through_hooks(size_t place, const LazyTensor& gradient) const;

  /// Returns a block of the gradient, in which any padding row is zero.
  [[nodiscard]] at::Tensor block_of(size_t place, const LazyTensor& gradient, int64_t first) const;
  /// Returns the factor that gives each problem's gradient a root mean square of 1, or 0 for a
  /// gradient of zero. All blocks but the `first_block` have to be formed for this.
  [[nodiscard]] at::Tensor normalising_factor(size_t place, const LazyTensor& gradient,
                                              const at::Tensor& first_block) const;
  /// Moves the rows of a parameter from number `first` on.
  void descend(size_t place, int64_t first, const at::Tensor& block);

  const Task& task_;
  PaddingRows padding_;
  Estimate& estimate_;
  std::vector<bool> written_;
  /// Finding this out waits for the device, so that is done at most once, and only for weight
  /// decay.
  std::optional<bool> measured_nothing_;
};

}  // namespace fwdgrad::detail
