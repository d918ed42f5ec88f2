// A measurer may draw Gaussian noise only in the subspace that the loss can see. The rest of the
// noise is independent of every slope, so its weighted sum over the population is one Gaussian
// vector, which is added afterwards. noise/reduced_draw.h has the mathematics for one layer.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "fwdgrad/core/directions.h"
#include "fwdgrad/runtime/key.h"

namespace fwdgrad::detail {

/// Relates the small coordinates in which noise was drawn to the perturbed tensors. Every list has
/// an entry for each perturbed tensor, and one that is not reduced has the same shape in both.
class Reduction {
 public:
  virtual ~Reduction() = default;

  /// The standard Gaussian directions that were drawn, in the small coordinates.
  std::shared_ptr<const Directions> directions;

  /// The isometry from the small coordinates into the perturbed tensors.
  [[nodiscard]] virtual std::vector<at::Tensor> embed(at::TensorList small) const = 0;

  /// The adjoint of `embed`.
  [[nodiscard]] virtual std::vector<at::Tensor> project(at::TensorList full) const = 0;

  /// Given the small directions summed with the `slopes` d, returns a sum that has the law of the
  /// dense directions': embed(sums) + |usable(d)| (I - embed project) Xi. The standard normal Xi
  /// comes from `key`. If ranks share the step, all of them must call it.
  [[nodiscard]] virtual std::vector<at::Tensor> lift(at::TensorList sums, const at::Tensor& slopes,
                                                     Key key) const = 0;
};

}  // namespace fwdgrad::detail
