// The kernels of perceptron.h. Both only ever move from a layer to the next one.
#include <algorithm>
#include <array>
#include <cmath>

#include "fwdgrad/kernels/perceptron.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/perceptron_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>
// Compiled once for each instruction set, like this file.
#include <hwy/contrib/math/math-inl.h>

#include "fwdgrad/kernels/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

/// A run of hidden units in one layer.
struct Tile {
  int64_t first;
  int64_t units;
};

/// out = base + scale * change. `out` may be `base`.
template <typename T>
void scaled_sum(const T* base, const T* change, double scale, int64_t size, T* out) {
  const Tag<T> d;
  const auto factor = hn::Set(d, static_cast<T>(scale));
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) {
    hn::StoreU(hn::MulAdd(factor, hn::LoadU(d, change + i), hn::LoadU(d, base + i)), d, out + i);
  }
  const auto rest = static_cast<size_t>(size - i);
  hn::StoreN(hn::MulAdd(factor, hn::LoadN(d, change + i, rest), hn::LoadN(d, base + i, rest)), d,
             out + i, rest);
}

/// Writes what the member's noise adds to a tile of the first layer, for a step of 1.
template <typename T>
void first_layer_change(const KernelNetwork<T>& network, const T* noise, Tile tile, T* out) {
  const auto& layer = network.layers.front();
  const bool biased = layer.bias_noise >= 0;
  for (int64_t unit = 0; biased && unit < tile.units; ++unit) {
    std::fill_n(out + (unit * network.columns), network.columns,
                noise[layer.bias_noise + tile.first + unit]);
  }
  multiply<T>({.out = out,
               .left = noise + layer.weight_noise + (tile.first * layer.inputs),
               .left_stride = layer.inputs,
               .right = network.input,
               .rows = tile.units,
               .depth = layer.inputs,
               .columns = network.columns,
               .accumulate = biased,
               .triangular = network.triangular});
}

/// Adds a tile's share to the `next` layer, whose weights for that tile start at `weights`.
template <typename T>
void feed(const KernelNetwork<T>& network, const KernelLayer<T>& next, const T* weights,
          int64_t stride, Tile tile, const T* values, T* out) {
  multiply<T>({.out = out,
               .left = weights,
               .left_stride = stride,
               .right = values,
               .rows = next.units,
               .depth = tile.units,
               .columns = network.columns,
               .accumulate = true});
}

/// Carries a tile of tangents across the activation, in place.
template <typename T>
void gate(const KernelNetwork<T>& network, const KernelLayer<T>& layer, Tile tile, T* tangent) {
  const Tag<T> d;
  const bool relu = network.nonlinearity == Nonlinearity::kRelu;
  const T* gates = (relu ? layer.after : layer.derivative) + (tile.first * network.columns);
  const int64_t size = tile.units * network.columns;
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const auto value = hn::LoadU(d, tangent + i);
    const auto factor = hn::LoadU(d, gates + i);
    hn::StoreU(
        relu ? hn::IfThenElseZero(hn::Gt(factor, hn::Zero(d)), value) : hn::Mul(factor, value), d,
        tangent + i);
  }
}

/// Applies the activation in place. A NaN stays a NaN.
template <typename T>
void activate(Nonlinearity nonlinearity, int64_t size, T* values) {
  const Tag<T> d;
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const auto z = hn::LoadU(d, values + i);
    const auto negative = hn::Lt(z, hn::Zero(d));
    if (nonlinearity == Nonlinearity::kRelu) {
      hn::StoreU(hn::IfThenZeroElse(negative, z), d, values + i);
    } else if (nonlinearity == Nonlinearity::kElu) {
      hn::StoreU(hn::IfThenElse(negative, hn::Expm1(d, z), z), d, values + i);
    } else {
      hn::StoreU(hn::IfThenElse(hn::IsNaN(z), z, hn::Tanh(d, z)), d, values + i);
    }
  }
}

/// The mean cross-entropy of `logits`, summed in double so that small differences survive.
template <typename T>
double cross_entropy(const KernelNetwork<T>& network, const T* logits) {
  const Tag<T> d;
  const int64_t size = network.layers.back().units * network.columns;
  double total = 0;
  for (int64_t first = 0; first < network.examples; first += kLanes<T>) {
    auto largest = hn::LoadU(d, logits + first);
    for (int64_t i = first; i < size; i += network.columns) {
      largest = hn::Max(largest, hn::LoadU(d, logits + i));
    }
    // Highway's Exp and Log are undefined on NaN, so `poison` carries non-finite logits past them.
    auto sum = hn::Zero(d);
    auto poison = hn::Zero(d);
    for (int64_t i = first; i < size; i += network.columns) {
      const auto shifted = hn::Sub(hn::LoadU(d, logits + i), largest);
      sum = hn::Add(sum, hn::Exp(d, shifted));
      poison = hn::MulAdd(shifted, hn::Zero(d), poison);
    }
    std::array<T, kColumnMultiple> shifts{};
    std::array<T, kColumnMultiple> logs{};
    hn::StoreU(largest, d, shifts.data());
    hn::StoreU(hn::Add(hn::Log(d, sum), poison), d, logs.data());
    for (int64_t lane = 0; lane < std::min(kLanes<T>, network.examples - first); ++lane) {
      const int64_t example = first + lane;
      const double labelled = logits[(network.labels[example] * network.columns) + example];
      total += shifts[lane] - labelled + logs[lane];
    }
  }
  return total / static_cast<double>(network.examples);
}

/// The tangent of the mean cross-entropy, given the tangent of the logits.
template <typename T>
double cross_entropy_tangent(const KernelNetwork<T>& network, const T* tangent) {
  const int64_t size = network.layers.back().units * network.columns;
  double total = 0;
  for (int64_t example = 0; example < network.examples; ++example) {
    double slope = -tangent[(network.labels[example] * network.columns) + example];
    for (int64_t i = example; i < size; i += network.columns) {
      slope += double{network.probabilities[i]} * tangent[i];
    }
    total += slope;
  }
  return total / static_cast<double>(network.examples);
}

template <typename T>
double slope(const KernelNetwork<T>& network, const T* noise, T* scratch) {
  const int64_t columns = network.columns;
  T* tangent = scratch;  // A tile of the first layer, or the whole of a later one.
  T* next_tangent = scratch + (kTileUnits * columns);
  for (size_t l = 0; l + 1 < network.layers.size(); ++l) {
    const auto& layer = network.layers[l];
    const auto& next = network.layers[l + 1];
    for (int64_t unit = 0; unit < next.units; ++unit) {
      std::fill_n(next_tangent + (unit * columns), columns, noise[next.bias_noise + unit]);
    }
    for (int64_t first = 0; first < layer.units; first += kTileUnits) {
      const Tile tile{.first = first, .units = std::min(kTileUnits, layer.units - first)};
      T* values = l == 0 ? tangent : tangent + (first * columns);
      if (l == 0) {
        first_layer_change(network, noise, tile, values);
      }
      gate(network, layer, tile, values);
      feed(network, next, next.weight + first, next.inputs, tile, values, next_tangent);
      feed(network, next, noise + next.weight_noise + first, next.inputs, tile,
           layer.after + (first * columns), next_tangent);
    }
    tangent = next_tangent;
    next_tangent += next.units * columns;
  }
  return cross_entropy_tangent(network, tangent);
}

template <typename T>
void losses(const KernelNetwork<T>& network, const T* noise, std::span<const double> steps,
            std::span<double> out, T* scratch) {
  const int64_t columns = network.columns;
  T* change = scratch;  // The first layer is linear, so all steps share its product with the noise.
  T* first_layer = change + (kTileUnits * columns);
  T* current = nullptr;  // A later layer, once for each step.
  T* upcoming = first_layer + (kTileUnits * columns);
  T* weights = scratch + network.scratch_size() - (network.widest_later_layer() * kTileUnits);

  for (size_t l = 0; l + 1 < network.layers.size(); ++l) {
    const auto& layer = network.layers[l];
    const auto& next = network.layers[l + 1];
    for (int64_t row = 0; row < std::ssize(steps) * next.units; ++row) {
      const int64_t unit = row % next.units;
      const auto step = static_cast<T>(steps[row / next.units]);
      std::fill_n(upcoming + (row * columns), columns,
                  next.bias[unit] + (step * noise[next.bias_noise + unit]));
    }
    for (int64_t first = 0; first < layer.units; first += kTileUnits) {
      const Tile tile{.first = first, .units = std::min(kTileUnits, layer.units - first)};
      if (l == 0) {
        first_layer_change(network, noise, tile, change);
      }
      for (int64_t s = 0; s < std::ssize(steps); ++s) {
        T* values = l == 0 ? first_layer : current + (((s * layer.units) + first) * columns);
        if (l == 0) {
          scaled_sum(layer.before + (first * columns), change, steps[s], tile.units * columns,
                     values);
        }
        activate(network.nonlinearity, tile.units * columns, values);
        for (int64_t unit = 0; unit < next.units; ++unit) {
          const int64_t at = (unit * next.inputs) + first;
          scaled_sum(next.weight + at, noise + next.weight_noise + at, steps[s], tile.units,
                     weights + (unit * kTileUnits));
        }
        feed(network, next, weights, kTileUnits, tile, values,
             upcoming + (s * next.units * columns));
      }
    }
    current = upcoming;
    upcoming += std::ssize(steps) * next.units * columns;
  }
  for (int64_t s = 0; s < std::ssize(steps); ++s) {
    out[s] = cross_entropy(network, current + (s * network.layers.back().units * columns));
  }
}

}  // namespace
}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fwdgrad::detail {

template <typename T>
double tangent_slope(const KernelNetwork<T>& network, const T* noise, T* scratch) {
  HWY_EXPORT_T(kSlope, slope<T>);
  return HWY_DYNAMIC_DISPATCH_T(kSlope)(network, noise, scratch);
}

template <typename T>
void perturbed_losses(const KernelNetwork<T>& network, const T* noise,
                      std::span<const double> steps, std::span<double> losses, T* scratch) {
  HWY_EXPORT_T(kLosses, losses<T>);
  HWY_DYNAMIC_DISPATCH_T(kLosses)(network, noise, steps, losses, scratch);
}

template <typename T>
void add_scaled(std::span<T> sum, const T* values, double scale) {
  HWY_EXPORT_T(kScaledSum, scaled_sum<T>);
  HWY_DYNAMIC_DISPATCH_T(kScaledSum)(sum.data(), values, scale, std::ssize(sum), sum.data());
}

template double tangent_slope(const KernelNetwork<float>&, const float*, float*);
template double tangent_slope(const KernelNetwork<double>&, const double*, double*);
template void perturbed_losses(const KernelNetwork<float>&, const float*, std::span<const double>,
                               std::span<double>, float*);
template void perturbed_losses(const KernelNetwork<double>&, const double*, std::span<const double>,
                               std::span<double>, double*);
template void add_scaled(std::span<float>, const float*, double);
template void add_scaled(std::span<double>, const double*, double);

}  // namespace fwdgrad::detail
#endif
