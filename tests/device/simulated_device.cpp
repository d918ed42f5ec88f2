// Private LibTorch API: PrivateUse1, the backend that it leaves free for other devices.
#include "device/simulated_device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/rand_like.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>

namespace fwdgrad::testing {
namespace {

const c10::Device kSimulated(c10::kPrivateUse1, 0);
constexpr c10::DispatchKeySet kSimulatedKeys(c10::DispatchKey::PrivateUse1);

/// On CUDA, these read a result, its size or an error code on the host.
constexpr std::array<std::string_view, 10> kWaitingOperators{
    "aten::_local_scalar_dense", "aten::equal",       "aten::nonzero",
    "aten::masked_select",       "aten::_unique2",    "aten::bincount",
    "aten::_linalg_eigh",        "aten::_linalg_svd", "aten::linalg_eig",
    "aten::linalg_lstsq"};

std::mutex notes_mutex;
std::vector<std::string> noted_waits;
std::vector<std::string> noted_launches;
/// While the CPU stands in for the device, its copies are the simulation's own.
thread_local bool standing_in = false;

void note(std::vector<std::string>& notes, std::string_view name) {
  if (!standing_in) {
    const std::scoped_lock lock(notes_mutex);
    notes.emplace_back(name);
  }
}

struct SimulatedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kSimulated};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
SimulatedMemory simulated_memory;

/// One device with one stream, whose work is always done.
struct SimulatedGuard final : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  [[nodiscard]] c10::Device getDevice() const override { return kSimulated; }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device /*device*/) const override {
    return kSimulated;
  }
  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kSimulated);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

struct SimulatedHooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

at::Tensor allocate(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                    std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &simulated_memory, kSimulatedKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor allocate_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout> /*layout*/,
                            std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &simulated_memory, kSimulatedKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor seen_from_cpu(const at::Tensor& tensor) {
  return tensor.is_cpu()
             ? tensor
             : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

at::Tensor copy_between(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  // A copy to the CPU is of no use until the host has waited for it.
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) {
    note(noted_waits, to.is_cpu() ? "a copy to the CPU" : "a copy from the CPU");
  }
  if (to.numel() > 0) {
    note(noted_launches, "a copy");
    seen_from_cpu(to).copy_(seen_from_cpu(from));
  }
  return to;
}

const at::Tensor& reallocate(const at::Tensor& tensor, at::IntArrayRef sizes,
                             std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    const auto fresh = allocate(sizes, tensor.scalar_type(), {}, {}, {}, format);
    const int64_t kept = std::min(tensor.numel(), fresh.numel());
    copy_between(tensor.flatten().slice(0, 0, kept), fresh.flatten().slice(0, 0, kept), false);
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides(), 0);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): resize_ has this signature.
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_between(from, reallocate(to, from.sizes(), {}), /*non_blocking=*/false);
}

/// As on CUDA, the mask is not the one that `bernoulli_` makes from the same generator.
std::tuple<at::Tensor, at::Tensor> fused_dropout(const at::Tensor& input, double share,
                                                 std::optional<bool> /*training*/) {
  const auto mask = at::rand_like(input).ge(share);
  return {input.mul(mask).div(1 - share), mask};
}

void check_operand(std::string_view name, const c10::IValue& operand) {
  if (!operand.isTensor() || !operand.toTensor().defined()) {
    return;
  }
  const auto& tensor = operand.toTensor();
  TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0, name, " mixes devices: a tensor of shape ",
              tensor.sizes(), " is on the CPU.");
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string_view name = op.schema().name();
  for (const auto& argument : std::span(*stack).last(op.schema().arguments().size())) {
    for (const auto& operand : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      check_operand(name, operand);
    }
  }
  if (std::ranges::find(kWaitingOperators, name) != kWaitingOperators.end()) {
    note(noted_waits, name);
  }
  note(noted_launches, name);
  const auto done =
      c10::make_scope_exit([before = std::exchange(standing_in, true)] { standing_in = before; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("resize_", reallocate);
  library.impl("_copy_from", copy_between);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("native_dropout", fused_dropout);
  // This lets a module move between here and the CPU.
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& /*self*/, const at::Tensor& /*from*/) { return true; });
  // These only describe memory, on any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  // LibTorch's own kernels for these would look for the device's.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace

c10::Device simulated_device() {
  static std::once_flag added;
  std::call_once(added, [] {
    static const SimulatedGuard guard;
    static SimulatedHooks hooks;
    c10::register_privateuse1_backend("simulated");
    c10::SetAllocator(c10::kPrivateUse1, &simulated_memory);
    const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, &guard);
    at::RegisterPrivateUse1HooksInterface(&hooks);
  });
  return kSimulated;
}

std::vector<std::string> take_waits() {
  const std::scoped_lock lock(notes_mutex);
  return std::exchange(noted_waits, {});
}

std::vector<std::string> take_launches() {
  const std::scoped_lock lock(notes_mutex);
  return std::exchange(noted_launches, {});
}

}  // namespace fwdgrad::testing
