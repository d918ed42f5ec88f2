// The reduced draw as offsets. It is right only if each layer's input is the one that was surveyed,
// so every run compares the two.
#pragma once

#include <map>
#include <vector>

#include "fwdgrad/run/offset_survey.h"
#include "fwdgrad/run/weight_subspace.h"

namespace fwdgrad::detail {

class ReducedOffsets final : public Reduction {
 public:
  /// `dense` are the standard Gaussian directions that it replaces.
  ReducedOffsets(OffsetSurvey survey, const Directions& dense);

  /// Given a chunk of `directions`, makes the reduced parameters' parts give offsets. Those throw
  /// a `c10::Error` if a run meets other layers than the survey did.
  [[nodiscard]] Chunk with_offsets(Chunk chunk) const;

  /// Ends the step's runs, and throws a `c10::Error` if a layer's input differed in one of them. It
  /// waits for the device.
  void verify() const;

  [[nodiscard]] std::vector<at::Tensor> embed(at::TensorList small) const override;
  [[nodiscard]] std::vector<at::Tensor> project(at::TensorList full) const override;
  [[nodiscard]] std::vector<at::Tensor> lift(at::TensorList sums, const at::Tensor& slopes,
                                             Key key) const override;

 private:
  /// Returns `tensors`, with `change(subspace, place)` in place of each one that is reduced.
  template <typename Change>
  [[nodiscard]] std::vector<at::Tensor> changed(at::TensorList tensors,
                                                const Change& change) const {
    auto result = tensors.vec();
    for (const auto& [place, subspace] : subspaces_) {
      result[place] = change(subspace, place);
    }
    return result;
  }

  std::vector<LayerInputs> inputs_;
  std::map<size_t, WeightSubspace> subspaces_;
  /// A boolean: whether any layer's input has differed from the survey's.
  at::Tensor inputs_differed_;
};

}  // namespace fwdgrad::detail
