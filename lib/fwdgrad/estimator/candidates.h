// The weights at which one step of ES needs the loss.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "fwdgrad/core/directions.h"

namespace fwdgrad {
namespace detail {
struct Asked;
}  // namespace detail

/// From `Estimator::ask`. It holds one copy of the parameters, and makes each candidate on demand.
///
/// With `Antithetic`, candidates 2s and 2s + 1 are x + sigma e_s and x - sigma e_s. Otherwise
/// candidate s is x + sigma e_s, and for `OneSided` a last one is x.
class Candidates {
 public:
  /// N, the number of losses to tell.
  [[nodiscard]] int64_t size() const;

  /// Returns a new tensor for each trainable parameter. Several threads may call it at once.
  [[nodiscard]] std::vector<at::Tensor> operator[](int64_t index) const;

  /// Returns them all, as a tensor `[N, ...]` for each trainable parameter.
  [[nodiscard]] std::vector<at::Tensor> stacked() const;

  /// Returns them all, a row each: `[N, ..., D]`.
  [[nodiscard]] at::Tensor dense() const;

  /// Returns `loss()`, called while the parameters themselves hold one candidate. They have their
  /// own bits back afterwards, also if it throws. All calls share one dropout mask. Only the last
  /// candidate advances the buffers, and any other tensor or generator that `loss` reads and then
  /// changes. Call it from one thread at a time.
  double evaluate(int64_t index, const std::function<double()>& loss) const;

 private:
  friend class Estimator;
  friend class PersistentES;

  explicit Candidates(std::shared_ptr<const detail::Asked> asked) : asked_(std::move(asked)) {}

  /// Returns the same step's candidates along other directions.
  [[nodiscard]] Candidates along(std::shared_ptr<const Directions> directions) const;

  std::shared_ptr<const detail::Asked> asked_;
};

}  // namespace fwdgrad
