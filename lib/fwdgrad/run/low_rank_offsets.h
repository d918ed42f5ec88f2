// Low-rank noise as offsets. With the noise A R^T / sqrt(r), a member's layer is
// x W^T + (x R) A^T / sqrt(r). That holds for any input, and however often the weight is used.
#pragma once

#include <string>
#include <vector>

#include "fwdgrad/run/offsets.h"

namespace fwdgrad::detail {

/// Its noise is as from `Sampler::factor_directions`.
class LowRankOffsets final : public Offsets {
 public:
  /// `reasons` has what `dense_reason` starts out as, for each parameter.
  LowRankOffsets(at::TensorList parameters, std::vector<std::string> reasons)
      : parameters_(parameters), reasons_(std::move(reasons)) {}

  [[nodiscard]] const std::string& dense_reason(size_t place) const override {
    return reasons_[place];
  }
  void add(const OffsetUse& use, const at::Tensor& outputs) override;
  at::Tensor form(size_t place, const at::Tensor& noise, const std::string& reader) override;

  /// Notes that the parameter's noise has to be formed for `reader`. It then takes no more offsets.
  void give_up(size_t place, const std::string& reader);
  [[nodiscard]] const std::vector<std::string>& dense_reasons() const { return reasons_; }

 private:
  at::TensorList parameters_;
  std::vector<std::string> reasons_;
};

}  // namespace fwdgrad::detail
