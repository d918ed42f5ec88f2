#include "fwdgrad/noise/noise_tensor.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#ifdef FWDGRAD_HAS_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "fwdgrad/kernels/noise.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::detail {
namespace {

/// Fewer values than this are drawn sooner than another thread can wake.
constexpr int64_t kValuesPerThread = 8192;
/// Threads share a long row in pieces of this size, which is whole groups of any noise.
constexpr int64_t kPieceValues = 16 * values_per_group(NoiseKind::kSign);

}  // namespace

at::Tensor noise_tensor(const Stream& first, int64_t members, int64_t size, at::Device device) {
  const auto options = at::dtype(at::kFloat);
  if (size == 0) {
    return at::empty({members, size}, options.device(device));
  }
#ifdef FWDGRAD_HAS_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    auto noise = at::empty({members, size}, options.device(device));
    fill_noise_on_gpu(first, members, size, noise.data_ptr<float>(),
                      c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return noise;
  }
#endif
  const auto noise = at::empty({members, size}, options);
  auto* data = noise.data_ptr<float>();
  const int64_t pieces = (size + kPieceValues - 1) / kPieceValues;
  parallel_for_each(members * pieces, 1 + (kValuesPerThread / size), [&](int64_t task) {
    const int64_t row = task / pieces;
    const int64_t start = task % pieces * kPieceValues;
    Stream stream = first;
    stream.member += row;
    stream.first_group += start / values_per_group(stream.noise);
    fill_noise(stream,
               std::span(data + (row * size) + start, std::min(kPieceValues, size - start)));
  });
  return noise.to(device, at::kFloat, /*non_blocking=*/true);
}

}  // namespace fwdgrad::detail
