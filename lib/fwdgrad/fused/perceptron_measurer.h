// The fused backend on a perceptron's weights. It measures in the SIMD kernels where they apply,
// and otherwise in tensor algebra.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/distributed/ranks.h"
#include "fwdgrad/fused/perceptron_batch.h"

namespace fwdgrad::detail {

/// Holds the unperturbed pass, which all members share. The batch and the ranks must outlive it.
class PerceptronMeasurer final : public Measurer {
 public:
  /// If the request allows it and it pays, the first layer takes the reduced draw. For FG, so does
  /// each later hidden layer where it pays. The directions are then replaced by the small ones.
  /// The draw stays dense unless the members together would draw `least_saving` fewer normals.
  PerceptronMeasurer(Request asked, const PerceptronBatch& batch, const Ranks& ranks,
                     int64_t least_saving = 0);

  Measurement measure(Members members, bool with_sums) override;

 private:
  /// Factorises the inputs of the layers that have no reason to draw densely.
  void reduce(const Ranks& ranks);
  Measurement measure_slopes(Members members, bool with_sums);

  const PerceptronBatch& batch_;
  /// For each parameter.
  std::vector<std::string> dense_reasons_;
  bool simd_ = false;
  CleanPass pass_;
  std::shared_ptr<const Reduction> reduction_;
};

}  // namespace fwdgrad::detail
