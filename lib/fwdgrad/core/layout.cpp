#include "fwdgrad/core/layout.h"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>

namespace fwdgrad::detail {
namespace {

// A CPU is fastest when malloc can recycle a chunk. A GPU is fastest with few, large launches.
constexpr int64_t kCpuChunkBytes = int64_t{16} << 20;
constexpr int64_t kGpuChunkBytes = int64_t{512} << 20;
// Activations grow with the chunk too, and dominate in models with few weights.
constexpr int64_t kMaxChunkMembers = 128;

}  // namespace

int64_t Layout::Entry::size() const { return c10::multiply_integers(shape); }

std::vector<int64_t> Layout::Entry::stacked(int64_t count) const {
  std::vector<int64_t> result = shape;
  result.insert(result.begin(), count);
  return result;
}

Layout Layout::of(at::TensorList tensors) {
  Layout layout{.entries = {}, .device = tensors.front().device()};
  for (const auto& tensor : tensors) {
    layout.entries.push_back({.shape = tensor.sizes().vec(), .dtype = tensor.scalar_type()});
  }
  return layout;
}

int64_t Layout::dimension() const {
  int64_t total = 0;
  for (const auto& entry : entries) {
    total += entry.size();
  }
  return total;
}

at::ScalarType Layout::working_dtype() const {
  const auto is_double = [](const Entry& entry) { return entry.dtype == at::kDouble; };
  return std::ranges::any_of(entries, is_double) ? at::kDouble : at::kFloat;
}

int64_t Layout::members_per_chunk() const {
  const int64_t budget = device.is_cpu() ? kCpuChunkBytes : kGpuChunkBytes;
  const int64_t bytes = dimension() * static_cast<int64_t>(c10::elementSize(working_dtype()));
  return std::clamp<int64_t>(budget / bytes, 1, kMaxChunkMembers);
}

at::Tensor flatten_and_join(at::TensorList tensors, int64_t kept) {
  std::vector<at::Tensor> flat;
  for (const auto& tensor : tensors) {
    flat.push_back(tensor.unsqueeze(-1).flatten(kept));
  }
  return at::cat(flat, -1);
}

}  // namespace fwdgrad::detail
