#include "fwdgrad/run/low_rank_offsets.h"

#include "fwdgrad/noise/factors.h"

namespace fwdgrad::detail {

void LowRankOffsets::give_up(size_t place, const std::string& reader) {
  if (covers(place)) {
    reasons_[place] = read_through(reader);
  }
}

void LowRankOffsets::add(const OffsetUse& use, const at::Tensor& outputs) {
  const WeightPart& part = use.part;
  const Factors factors(use.noise.to(outputs.scalar_type()), parameters_[part.place].size(0));
  const auto by_row = factors.left.narrow(2, part.first_row, part.rows);
  const auto inner = use.layer.apply_each(use.input, part.rows_are_inputs ? by_row : factors.right);
  use.layer.mix_into(outputs, inner, part.rows_are_inputs ? factors.right : by_row,
                     use.scale * factors.scale);
}

at::Tensor LowRankOffsets::form(size_t place, const at::Tensor& noise, const std::string& reader) {
  give_up(place, reader);
  const at::Tensor& parameter = parameters_[place];
  const auto formed =
      parameter.dim() < 2
          ? noise
          : Factors(noise, parameter.size(0)).formed().unflatten(2, parameter.sizes().slice(1));
  return formed.to(parameter.scalar_type());
}

}  // namespace fwdgrad::detail
