// The weights at which one step of ES needs the loss.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/core/unroll.h"

namespace fwdgrad {
namespace detail {
struct Asked;
class RowRun;
}  // namespace detail

/// From `Estimator::ask`. It holds one copy of the parameters, and makes each candidate on demand.
/// Those of `optim::LeanES` hold no copy, and last until its next step.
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

  /// Calls `body` once, with row i of the batch seeing the weights of candidate `members[i]`. That
  /// costs about one plain call, and forms no weight matrix. The noise must have a `rank`.
  ///
  /// The batch is each tensor from outside whose first dimension has as many entries as `members`.
  /// Its rows are followed through the model's operators. If they cannot be traced to a layer, or
  /// the model reads a matrix other than as a layer's weight, this throws and names the parameter.
  /// Nothing is undone: caches and buffers advance, and each row has its own random numbers.
  void by_rows(const std::vector<int64_t>& members, const std::function<void()>& body) const;
  /// Internal: the same for as long as the result exists.
  [[nodiscard]] std::shared_ptr<detail::RowRun> open_rows(
      const std::vector<int64_t>& members) const;

  /// What `run` returns, with the candidates as the first dimension of each tensor.
  struct Outcome {
    at::Tensor losses;
    UnrollState states;
    /// As in `Estimate`.
    std::string loop_reason;
  };

  /// Runs one window for every candidate, from its row of `states`, in batches. `unroll` is written
  /// for one candidate, and is treated as `Estimator::backward` treats a closure. The parameters
  /// must not have changed since `ask`.
  [[nodiscard]] Outcome run(const Unroll& unroll, const UnrollState& states) const;

  [[nodiscard]] std::shared_ptr<const Directions> directions() const;
  /// The probe's sigma when the candidates were asked for.
  [[nodiscard]] double sigma() const;

  /// Returns the same step's candidates along other directions, of the same population and layout.
  /// `Estimator::tell` sums the directions of the candidates that it is given.
  [[nodiscard]] Candidates along(std::shared_ptr<const Directions> directions) const;

 private:
  friend class Estimator;

  explicit Candidates(std::shared_ptr<const detail::Asked> asked) : asked_(std::move(asked)) {}

  std::shared_ptr<const detail::Asked> asked_;
};

}  // namespace fwdgrad
