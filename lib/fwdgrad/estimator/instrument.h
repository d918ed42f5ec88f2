// One step's objective, behind whichever backend answers it.
#pragma once

#include <optional>

#include "fwdgrad/directions/sampler.h"
#include "fwdgrad/estimator/estimate.h"
#include "fwdgrad/estimator/options.h"
#include "fwdgrad/fused/perceptron_batch.h"
#include "fwdgrad/general/closure_meter.h"

namespace fwdgrad::detail {

/// However often it measures, the objective's buffers and random numbers advance once. Everything
/// that it is given must outlive it.
class Instrument {
 public:
  /// `batch` is null for a plain closure.
  Instrument(const Closure& loss, const PerceptronBatch* batch, at::TensorList parameters,
             at::TensorList buffers, const EstimatorOptions& options);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Stencil& probe() const { return probe_; }
  [[nodiscard]] int64_t chunk_size() const;

  /// The parameters as one vector for each problem, in the working dtype.
  [[nodiscard]] at::Tensor position() const;

  Measurement measure(const Sampler& sampler);
  Measurement measure(const Directions& directions, const Stencil& stencil);
  at::Tensor loss_at(const at::Tensor& position);

  /// Ends the step. `slopes` has a row for each direction.
  Estimate finish(std::vector<at::Tensor> gradients, const at::Tensor& loss,
                  const at::Tensor& slopes);

 private:
  ClosureMeter& closure();

  const EstimatorOptions& options_;
  Layout layout_;
  Stencil probe_;
  ClosureProblem problem_;
  /// Null unless the fused backend answers.
  const PerceptronBatch* fused_ = nullptr;
  std::optional<ClosureMeter> closure_;
  Estimate result_;
};

}  // namespace fwdgrad::detail
