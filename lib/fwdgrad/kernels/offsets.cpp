#include "fwdgrad/kernels/offsets.h"

#include <algorithm>
#include <utility>

namespace fwdgrad::detail {
namespace {

/// Examples that go through the network at a time.
constexpr int64_t kTileExamples = 12;

template <typename T>
int64_t tile_stride(const OffsetNetwork<T>& network) {
  const auto widest = std::ranges::max_element(network.layers, {}, &OffsetLayer<T>::units);
  return round_up(widest->units, kMaxLanes);
}

/// Takes every example through the network, and returns the last layer as `[classes, columns]`.
/// `cross(layer, example, row)` adds the noise to one example's row and takes it across any
/// activation. It finds there the product with the layer's weights, or nothing in the first layer.
template <typename T, typename Cross>
const T* push_forward(const OffsetNetwork<T>& network, const LazyNoise<T>& noise, T* scratch,
                      const Cross& cross) {
  const KernelLoss<T>& loss = network.loss;
  const int64_t stride = tile_stride(network);
  Rows<T> values{scratch, stride};
  Rows<T> previous = values.from(kTileExamples);
  const Rows<T> logits{previous.at(kTileExamples), loss.columns};
  std::fill(logits.data, logits.at(loss.classes), 0);

  for (int64_t first = 0; first < loss.examples; first += kTileExamples) {
    const int64_t count = std::min(kTileExamples, loss.examples - first);
    noise.draw_up_to((first + count) * network.layers[0].units);
    for (size_t l = 0; l < network.layers.size(); ++l) {
      const auto& layer = network.layers[l];
      if (l > 0) {
        std::swap(values, previous);
        multiply<T>({.out = values,
                     .left = previous,
                     .right = layer.transposed_weight,
                     .rows = count,
                     .depth = network.layers[l - 1].units,
                     .columns = layer.transposed_weight.stride});
      }
      for (int64_t row = 0; row < count; ++row) {
        cross(l, first + row, std::span(values.at(row), layer.units));
      }
    }
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t label = 0; label < loss.classes; ++label) {
        *logits.at(label, first + row) = *values.at(row, label);
      }
    }
  }
  return logits.data;
}

}  // namespace

template <typename T>
int64_t OffsetNetwork<T>::scratch_size() const {
  return (2 * kTileExamples * tile_stride(*this)) + (loss.classes * loss.columns);
}

template <typename T>
void OffsetNetwork<T>::slopes(const LazyNoise<T>& noise, T* scratch, std::span<double> out) const {
  const auto cross = [&](size_t l, int64_t example, std::span<T> row) {
    const int64_t at = example * layers[l].units;
    const T* tangent = noise.values + layers[l].noise + at;
    if (l > 0) {
      scaled_sum(row.data(), tangent, 1, row);
      tangent = row.data();
    }
    if (l + 1 < layers.size()) {
      entrywise_product(tangent, layers[l].derivative + at, row);
    }
  };
  loss.slopes(push_forward(*this, noise, scratch, cross), out);
}

template <typename T>
void OffsetNetwork<T>::losses(const LazyNoise<T>& noise, std::span<const double> steps, T* scratch,
                              std::span<double> out) const {
  for (int64_t s = 0; s < std::ssize(steps); ++s) {
    const auto cross = [&](size_t l, int64_t example, std::span<T> row) {
      const int64_t at = example * layers[l].units;
      const T* before = layers[l].before + at;
      if (l > 0) {
        scaled_sum(row.data(), layers[l].bias, 1, row);
        before = row.data();
      }
      if (l + 1 < layers.size()) {
        activate_sum(nonlinearity, before, noise.values + layers[l].noise + at, steps[s], row);
      } else {
        scaled_sum(before, noise.values + layers[l].noise + at, steps[s], row);
      }
    };
    loss.losses(push_forward(*this, noise, scratch, cross),
                out.subspan(s * loss.examples, loss.examples));
  }
}

template struct OffsetNetwork<float>;
template struct OffsetNetwork<double>;

}  // namespace fwdgrad::detail
