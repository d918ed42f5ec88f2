// The distributions that directions are drawn from.
#pragma once

#include <cstdint>

namespace fwdgrad {

/// Each has E[e e^T] = I, so forward gradients are unbiased with all of them. With S directions in
/// D dimensions the estimate has a variance of c |g|^2, with c as given.
enum class Distribution : uint8_t {
  /// Independent standard normal entries: c = (D + 1) / S. Only this one allows the reduced draw.
  kGaussian,
  /// Independent entries of +1 or -1: c = (D - 1) / S.
  kRademacher,
  /// Independent and uniform, of length sqrt(D): c = (D - 1) / S.
  kSphere,
  /// A uniform frame of S <= D orthogonal directions of length sqrt(D): c = (D - S) / S. It stores
  /// all S times D values, and costs S^2 D to draw.
  kOrthogonal,
};

}  // namespace fwdgrad
