// One step's objective, as a function of the variables that are perturbed, behind whichever backend
// answers it. The variables are the weights, or each example's activations.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "fwdgrad/backends/torch/loss_runner.h"
#include "fwdgrad/core/guess.h"
#include "fwdgrad/core/shard.h"
#include "fwdgrad/core/sweep.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/task.h"

namespace fwdgrad::detail {

/// However often it measures, the objective's buffers and random numbers advance once. The task
/// must outlive it.
class Instrument {
 public:
  virtual ~Instrument();
  Instrument(const Instrument&) = delete;
  Instrument& operator=(const Instrument&) = delete;

  [[nodiscard]] const Task& task() const { return task_; }
  /// Of the variables.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Stencil& probe() const { return probe_; }
  [[nodiscard]] int64_t chunk_size() const { return layout_.members_per_chunk(task_.chunking()); }

  /// Every pass over the population goes through this.
  [[nodiscard]] const Shard& shard() const { return shard_; }

  /// The step's directions.
  const Directions& directions();

  /// Its `loss_at` is valid for as long as the instrument is.
  GuessContext context();

  /// Measures along the step's directions, with the probe. The sums may be left out unless they are
  /// asked for.
  virtual Measurement measure_population(bool with_sums);
  virtual Measurement measure(const Directions& directions, const Stencil& stencil,
                              const Adder& add) = 0;
  /// As `measure_population`, for the readout's outputs, `[examples, C]`, in place of the loss.
  virtual Measurement measure_outputs();

  /// Returns the step's directions summed with `coefficients`, `[S, ...]`.
  virtual std::vector<at::Tensor> combine(const at::Tensor& coefficients);

  /// Ends the step. `gradients` are in the variables, and `slopes` has a row for each direction.
  Estimate finish(std::vector<at::Tensor> gradients, const at::Tensor& loss,
                  const at::Tensor& slopes);

  /// The variance of `Estimate::dense()` if each problem's estimate in the variables has the
  /// covariance u |r|^2 I + v r r^T, or nothing if that is not known.
  [[nodiscard]] virtual std::optional<double> variance(const at::Tensor& r, double u,
                                                       double v) const;

 protected:
  explicit Instrument(const Task& task);

  /// This rank's part of `measure_population`.
  virtual Measurement measure_members(Members members, bool with_sums);

  /// All of the context but `loss_at`.
  virtual GuessContext view();
  virtual at::Tensor loss_at(const at::Tensor& position) = 0;
  /// From gradients in the variables, to those in the parameters.
  virtual std::vector<at::Tensor> to_parameters(std::vector<at::Tensor> gradients);

  /// Runs closures. The first call takes this thread's turn.
  LossRunner& runner();

  void set_layout(Layout layout) { layout_ = std::move(layout); }
  /// What `finish` returns, for a backend to say how it measured.
  Estimate& report() { return report_; }

 private:
  const Task& task_;
  Layout layout_;
  Stencil probe_;
  Shard shard_;
  Estimate report_;
  std::unique_ptr<Directions> directions_;
  std::optional<LossRunner> runner_;
};

}  // namespace fwdgrad::detail
