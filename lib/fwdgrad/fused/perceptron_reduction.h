// The reduced draw in some layers of a perceptron.
#pragma once

#include <map>

#include "fwdgrad/core/reduction.h"
#include "fwdgrad/distributed/ranks.h"
#include "fwdgrad/noise/reduced_draw.h"

namespace fwdgrad::detail {

/// In the small coordinates, a reduced layer has one input for each example, and a bias of size 0.
class PerceptronReduction final : public Reduction {
 public:
  /// `dense` are the standard Gaussian directions in the weights and biases, and `draws` are by
  /// layer. The ranks, which share the rows of each lift, must outlive it.
  PerceptronReduction(const Directions& dense, std::map<size_t, ReducedDraw> draws,
                      const Ranks& ranks);

  [[nodiscard]] std::vector<at::Tensor> embed(at::TensorList small) const override;
  [[nodiscard]] std::vector<at::Tensor> project(at::TensorList full) const override;
  [[nodiscard]] std::vector<at::Tensor> lift(at::TensorList sums, const at::Tensor& slopes,
                                             Key key) const override;

 private:
  std::map<size_t, ReducedDraw> draws_;
  const Ranks& ranks_;
};

}  // namespace fwdgrad::detail
