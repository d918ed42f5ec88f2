// Many tests on a device, for the price of one wait.
#pragma once

#include <ATen/core/Tensor.h>

namespace fwdgrad::detail {

/// Whether `test` returns a true scalar for every one of `rows`, which are on the CPU, and reach it
/// on `device`. Only the CPU stops at the first that fails: asking any other would make it wait.
template <typename Test>
bool holds_for_every_row(const at::Tensor& rows, at::Device device, const Test& test) {
  const auto placed = rows.to(device, rows.scalar_type(), /*non_blocking=*/true);
  const auto holds = placed.new_ones({}, at::kBool);
  for (const auto& row : placed.unbind()) {
    holds.logical_and_(test(row));
    if (device.is_cpu() && !holds.item<bool>()) {
      return false;
    }
  }
  return holds.item<bool>();
}

}  // namespace fwdgrad::detail
