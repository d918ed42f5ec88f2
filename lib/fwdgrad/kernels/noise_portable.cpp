// Stands in for noise_simd.cpp in builds without Highway.
#include "fwdgrad/kernels/noise.h"

namespace fwdgrad::detail {

void fill_noise(const Stream& stream, std::span<float> out) { fill_noise_portably(stream, out); }

}  // namespace fwdgrad::detail
