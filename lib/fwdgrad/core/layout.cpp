#include "fwdgrad/core/layout.h"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "fwdgrad/runtime/free_memory.h"

namespace fwdgrad {
namespace {

// A CPU is fastest when malloc can recycle a chunk. A GPU is fastest with few, large launches.
constexpr int64_t kCpuChunkBytes = int64_t{16} << 20;
constexpr int64_t kGpuChunkBytes = int64_t{512} << 20;
constexpr int64_t kCpuChunkMembers = 128;
// Some CUDA kernels take at most 65,535 matrices in a batch, and a member may need several.
constexpr int64_t kMostChunkMembers = 16'384;

constexpr int64_t kCpuBudget = int64_t{256} << 20;
constexpr int64_t kGpuBudget = int64_t{4} << 30;
// A member holds its noise, its perturbed weights and a temporary of that size. It also holds about
// three copies of the activations of a plain pass.
constexpr int64_t kCopiesPerMember = 3;

}  // namespace

int64_t Layout::Entry::size() const { return c10::multiply_integers(shape); }

std::vector<int64_t> Layout::Entry::stacked(int64_t count) const {
  std::vector<int64_t> result = shape;
  result.insert(result.begin(), count);
  return result;
}

Layout Layout::of(at::TensorList tensors, int64_t problem_dims) {
  TORCH_CHECK_VALUE(!tensors.empty(), "fwdgrad::Layout::of: the list of tensors is empty.");
  const auto first = tensors.front().sizes();
  Layout layout{.entries = {}, .device = tensors.front().device()};
  for (const auto& tensor : tensors) {
    TORCH_CHECK_VALUE(
        tensor.dim() >= problem_dims &&
            tensor.sizes().slice(0, problem_dims) == first.slice(0, problem_dims),
        "fwdgrad::Estimator: with problem_dims = ", problem_dims,
        ", all parameters must share that many leading dimensions, but the first has shape ", first,
        " and one has ", tensor.sizes(), ".");
    layout.entries.push_back({.shape = tensor.sizes().vec(), .dtype = tensor.scalar_type()});
  }
  layout.problems = first.slice(0, problem_dims).vec();
  return layout;
}

int64_t Layout::dimension() const {
  int64_t total = 0;
  for (const auto& entry : entries) {
    total += entry.size();
  }
  return total / c10::multiply_integers(problems);
}

at::ScalarType Layout::working_dtype() const {
  const auto is_double = [](const Entry& entry) { return entry.dtype == at::kDouble; };
  return std::ranges::any_of(entries, is_double) ? at::kDouble : at::kFloat;
}

std::vector<int64_t> Layout::flat_shape() const {
  auto shape = problems;
  shape.push_back(dimension());
  return shape;
}

at::Tensor Layout::join(at::TensorList tensors) const {
  return detail::flatten_and_join(tensors, problem_dims())
      .to(working_dtype(), /*non_blocking=*/false, /*copy=*/tensors.size() == 1);
}

std::vector<at::Tensor> Layout::split(const at::Tensor& flat) const {
  const auto leading = flat.sizes().slice(0, flat.dim() - 1 - problem_dims());
  std::vector<at::Tensor> tensors;
  int64_t offset = 0;
  for (const auto& entry : entries) {
    auto shape = entry.shape;
    shape.insert(shape.begin(), leading.begin(), leading.end());
    const int64_t size = entry.size() / c10::multiply_integers(problems);
    tensors.push_back(flat.narrow(-1, offset, size).contiguous().view(shape));
    offset += size;
  }
  return tensors;
}

std::vector<at::Tensor> Layout::cast(std::vector<at::Tensor> tensors) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = tensors[i].to(entries[i].dtype);
  }
  return tensors;
}

namespace detail {

int64_t Chunking::budget(at::Device device) const {
  if (memory_budget > 0) {
    return memory_budget;
  }
  if (device.is_cpu()) {
    return kCpuBudget;
  }
  // A power of two, so that a small change in the free memory seldom changes the chunks.
  const auto half_of_free = static_cast<uint64_t>(free_memory(device).value_or(2 * kGpuBudget) / 2);
  return std::min(kGpuBudget, static_cast<int64_t>(std::bit_floor(half_of_free)));
}

int64_t Chunking::members(const Layout& layout, int64_t activation_bytes) const {
  if (size > 0) {
    return size;
  }
  const int64_t bytes = member_bytes(layout);
  const int64_t fastest = layout.device.is_cpu()
                              ? std::min(kCpuChunkBytes / bytes, kCpuChunkMembers)
                              : kGpuChunkBytes / bytes;
  return std::clamp<int64_t>(fastest, 1, most(layout, activation_bytes));
}

int64_t Chunking::most(const Layout& layout, int64_t activation_bytes) const {
  if (size > 0) {
    return size;
  }
  const int64_t bytes = kCopiesPerMember * (member_bytes(layout) + activation_bytes);
  return std::clamp<int64_t>(budget(layout.device) / bytes, 1, kMostChunkMembers);
}

int64_t member_bytes(const Layout& layout) {
  return c10::multiply_integers(layout.flat_shape()) *
         static_cast<int64_t>(c10::elementSize(layout.working_dtype()));
}

void check_fit(const char* source, at::TensorList tensors, const Layout& layout,
               at::IntArrayRef leading) {
  TORCH_CHECK_VALUE(tensors.size() == layout.entries.size(), source, " must return ",
                    layout.entries.size(), " tensors, but returned ", tensors.size(), ".");
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& tensor = tensors[i];
    c10::DimVector shape(leading);
    shape.append(layout.entries[i].shape.begin(), layout.entries[i].shape.end());
    TORCH_CHECK_VALUE(
        tensor.defined() && tensor.is_floating_point() && tensor.sizes() == shape &&
            tensor.device() == layout.device,
        source, " must return floats of shape ", at::IntArrayRef(shape), " on ", layout.device,
        " as tensor ", i, ", but returned ",
        tensor.defined() ? c10::str(tensor.toString(), " of shape ", tensor.sizes()) : "none", ".");
  }
}

std::vector<at::Tensor> distinct(at::TensorList tensors) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::vector<at::Tensor> result;
  std::ranges::copy_if(tensors, std::back_inserter(result), [&](const at::Tensor& tensor) {
    return tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  return result;
}

at::Tensor per_problem(const at::Tensor& values, const at::Tensor& tensor) {
  auto shape = values.sizes().vec();
  shape.resize(tensor.dim(), 1);
  return values.reshape(shape);
}

at::Tensor flatten_past(const at::Tensor& tensor, int64_t kept) {
  return tensor.dim() == kept ? tensor.unsqueeze(-1) : tensor.flatten(kept);
}

at::Tensor flatten_and_join(at::TensorList tensors, int64_t kept) {
  std::vector<at::Tensor> flat;
  for (const auto& tensor : tensors) {
    flat.push_back(flatten_past(tensor, kept));
  }
  return flat.size() == 1 ? flat.front() : at::cat(flat, -1);
}

}  // namespace detail
}  // namespace fwdgrad
