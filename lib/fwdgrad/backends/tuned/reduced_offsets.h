// The reduced draw as offsets. It is right only if each layer's input is the one that was surveyed,
// so every run checks that.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "fwdgrad/backends/torch/model.h"
#include "fwdgrad/backends/tuned/weight_subspace.h"
#include "fwdgrad/backends/tuned/weight_survey.h"
#include "fwdgrad/core/reduction.h"

namespace fwdgrad::detail {

/// Its noise is as from `directions()`. It throws a `c10::Error` if a run differs from the survey.
class ReducedOffsets final : public Offsets, public Reduction {
 public:
  /// `dense` are the standard Gaussian directions that it replaces.
  ReducedOffsets(std::vector<Surveyed> findings, const Directions& dense);

  [[nodiscard]] const std::string& dense_reason(size_t place) const override {
    return findings_[place].dense_reason;
  }
  void add(const OffsetUse& use, const at::Tensor& outputs) override;
  at::Tensor form(size_t place, const at::Tensor& noise, const std::string& reader) override;
  /// It waits for the device.
  void verify() const override;

  [[nodiscard]] std::shared_ptr<const Directions> directions() const override {
    return directions_;
  }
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

  std::vector<Surveyed> findings_;
  std::map<size_t, WeightSubspace> subspaces_;
  std::shared_ptr<const Directions> directions_;
  /// A boolean: whether any layer's input has differed from the survey's.
  at::Tensor inputs_differed_;
};

}  // namespace fwdgrad::detail
