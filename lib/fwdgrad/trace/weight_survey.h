// Learns from one plain run which parameters can take offsets, and what their layers' inputs are.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "fwdgrad/layers/weight_matrix.h"
#include "fwdgrad/trace/layer_call.h"
#include "fwdgrad/trace/tap.h"

namespace fwdgrad::detail {

/// What the run did with one parameter.
struct Surveyed {
  struct Use {
    Layer layer;
    WeightPart part;
    /// A copy. Layers that follow each other on one input share it.
    at::Tensor input;
    /// The number of rows in the input, or of indices if the layer is a lookup.
    int64_t rows = 0;
    /// Where they start among all of the parameter's rows, or among all of its indices.
    int64_t first = 0;
  };

  /// Empty if the parameter can take offsets.
  std::string dense_reason{};
  /// The rest is filled in only for the reduced draw. The uses are in the order of the run.
  std::vector<Use> uses{};
  /// Of all uses, with an input that several share counted once.
  int64_t rows = 0;
  int64_t indices = 0;
  WeightMatrix matrix{};
};

class WeightSurvey final : public Tap {
 public:
  struct Aim {
    /// Whether the members will be tangents.
    bool dual = false;
    /// Whether the offsets will be those of the reduced draw, and not of low-rank noise.
    bool reduces = false;
    int64_t population = 1;
  };

  WeightSurvey(at::TensorList parameters, const Aim& aim)
      : parameters_(parameters), aim_(aim), views_(parameters) {}

  /// Whether the parameters are large enough for the reduced draw to be worth a look.
  static bool may_repay(at::TensorList parameters, int64_t population);

  void start() override;
  void see(const Call& call) override;
  void finish() override;

  /// For each parameter.
  [[nodiscard]] const std::vector<Surveyed>& findings() const { return findings_; }

 private:
  void refuse(size_t place, const std::string& reason);
  /// Returns why this use of a parameter takes no offsets, or notes it and returns nothing.
  std::string admit(const LayerCall& found, const WeightPart& part, const Call& call);
  std::string admit_to_reduced_draw(Surveyed::Use use);
  [[nodiscard]] bool varies(const at::Tensor& tensor) const;
  void note_what_varies(const Call& call);

  at::TensorList parameters_;
  Aim aim_;
  WeightViews views_;
  std::vector<Surveyed> findings_;
  /// Under ES, the memory whose values were computed from a parameter, and so will differ between
  /// members. A weak pointer keeps its address from being used again.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> varying_;
  size_t varying_when_pruned_ = 0;
  /// The latest input that was copied, with its count of writes then, and the copy.
  at::Tensor latest_;
  int64_t latest_writes_ = 0;
  at::Tensor latest_copy_;
};

}  // namespace fwdgrad::detail
