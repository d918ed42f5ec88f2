// The kernels of pointwise.h. Highway compiles this file once for each instruction set.
#include <algorithm>
#include <array>

#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/kernels/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fwdgrad/kernels/pointwise_simd.cpp"
#include <hwy/foreach_target.h>  // Must precede highway.h.
#include <hwy/highway.h>
// Compiled once for each instruction set, like this file.
#include <hwy/contrib/math/math-inl.h>

#include "fwdgrad/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fwdgrad::detail::HWY_NAMESPACE {
namespace {

/// out = function(left, right), a vector at a time.
template <typename T, typename Function>
HWY_INLINE void transform(const T* left, const T* right, std::span<T> out,
                          const Function& function) {
  const Tag<T> d;
  int64_t i = 0;
  for (; i + kLanes<T> <= std::ssize(out); i += kLanes<T>) {
    hn::StoreU(function(hn::LoadU(d, left + i), hn::LoadU(d, right + i)), d, out.data() + i);
  }
  if (const size_t rest = out.size() - i; rest > 0) {
    store_first(function(load_first(d, left + i, rest), load_first(d, right + i, rest)), d,
                out.data() + i, rest);
  }
}

template <typename T>
void add_scaled(const T* base, const T* change, double scale, std::span<T> out) {
  const auto factor = hn::Set(Tag<T>{}, static_cast<T>(scale));
  transform(base, change, out, [&](auto b, auto c) HWY_ATTR { return hn::MulAdd(factor, c, b); });
}

template <typename T>
void multiply_entries(const T* left, const T* right, std::span<T> out) {
  transform(left, right, out, [](auto l, auto r) HWY_ATTR { return hn::Mul(l, r); });
}

/// Highway has a dot product, but the order of its sums differs between releases.
template <typename T>
double sum_products(const T* left, std::span<const T> right) {
  const Tag<T> d;
  const int64_t size = std::ssize(right);
  if (size < kLanes<T>) {
    return sum_lanes(d, hn::Mul(load_first(d, left, size), load_first(d, right.data(), size)));
  }
  const auto add_terms = [&](int64_t i, auto sum) HWY_ATTR {
    return hn::MulAdd(hn::LoadU(d, left + i), hn::LoadU(d, right.data() + i), sum);
  };
  // Each sum waits on its last term, so four grow side by side.
  std::array sums{hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  int64_t i = 0;
  for (; i + (4 * kLanes<T>) <= size; i += 4 * kLanes<T>) {
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v) {
      sums[v] = add_terms(i + (v * kLanes<T>), sums[v]);
    }
  }
  for (; i + kLanes<T> <= size; i += kLanes<T>) {
    sums[0] = add_terms(i, sums[0]);
  }
  // The last vector overlaps terms that are already counted.
  const int64_t last = size - kLanes<T>;
  sums[1] = hn::IfThenElse(hn::FirstN(d, i - last), sums[1], add_terms(last, sums[1]));
  return sum_lanes(d, hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
}

template <typename T>
void activate(Nonlinearity nonlinearity, const T* base, const T* change, double scale,
              std::span<T> out) {
  const Tag<T> d;
  const auto factor = hn::Set(d, static_cast<T>(scale));
  const auto apply = [&](const auto& function) HWY_ATTR {
    transform(base, change == nullptr ? base : change, out, [&](auto b, auto c) HWY_ATTR {
      return function(change == nullptr ? b : hn::MulAdd(factor, c, b));
    });
  };
  if (nonlinearity == Nonlinearity::kRelu) {
    apply([&](auto z) HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(z, hn::Zero(d)), z); });
  } else if (nonlinearity == Nonlinearity::kElu) {
    apply([&](auto z)
              HWY_ATTR { return hn::IfThenElse(hn::Lt(z, hn::Zero(d)), hn::Expm1(d, z), z); });
  } else {
    apply([&](auto z) HWY_ATTR { return hn::IfThenElse(hn::IsNaN(z), z, hn::Tanh(d, z)); });
  }
}

/// Calls `read(first)` for each vector of examples. That gives a function from a lane to its value.
template <typename T, typename Read>
HWY_INLINE void collect(const KernelLoss<T>& loss, std::span<double> out, const Read& read) {
  const int64_t examples = loss.examples;
  double total = 0;
  for (int64_t first = 0; first < examples; first += kLanes<T>) {
    const auto value_of = read(first);
    for (int64_t lane = 0; lane < std::min(kLanes<T>, examples - first); ++lane) {
      const double value = loss.scale * value_of(lane);
      total += value;
      out[out.size() > 1 ? first + lane : 0] = value;
    }
  }
  if (out.size() == 1) {
    out[0] = total / static_cast<double>(examples);
  }
}

/// For one vector of examples, writes the largest logit to `shift`, passes each class's
/// exp(logit - shift) and its place to `visit`, and returns their sum. That is NaN unless the
/// largest is finite and none is NaN.
template <typename T, typename Visit>
HWY_INLINE hn::Vec<Tag<T>> exponentiate(const KernelLoss<T>& loss, const T* logits, T* shift,
                                        const Visit& visit) {
  const Tag<T> d;
  const int64_t size = loss.classes * loss.columns;
  auto largest = hn::LoadU(d, logits);
  for (int64_t i = 0; i < size; i += loss.columns) {
    largest = hn::Max(largest, hn::LoadU(d, logits + i));
  }
  hn::StoreU(largest, d, shift);
  // Highway's Exp is undefined on NaN and on minus infinity.
  const auto lowest = hn::Set(d, hwy::LowestValue<T>());
  auto sum = hn::Zero(d);
  for (int64_t i = 0; i < size; i += loss.columns) {
    const auto shifted = hn::Sub(hn::LoadU(d, logits + i), largest);
    const auto power =
        hn::IfThenElse(hn::IsNaN(shifted), shifted, hn::Exp(d, hn::Max(shifted, lowest)));
    visit(power, i);
    sum = hn::Add(sum, power);
  }
  return sum;
}

template <typename T>
void normalise(const KernelLoss<T>& loss, const T* logits, T* out) {
  const Tag<T> d;
  std::array<T, kMaxLanes> shifts{};
  for (int64_t first = 0; first < loss.columns; first += kLanes<T>) {
    const auto sum = exponentiate(loss, logits + first, shifts.data(),
                                  [&](auto power, int64_t i)
                                      HWY_ATTR { hn::StoreU(power, d, out + first + i); });
    for (int64_t i = first; i < loss.classes * loss.columns; i += loss.columns) {
      hn::StoreU(hn::Div(hn::LoadU(d, out + i), sum), d, out + i);
    }
  }
}

template <typename T>
void cross_entropies(const KernelLoss<T>& loss, const T* logits, std::span<double> out) {
  const Tag<T> d;
  std::array<T, kMaxLanes> shifts{};
  std::array<T, kMaxLanes> logs{};
  collect(loss, out, [&](int64_t first) HWY_ATTR {
    const auto sum = exponentiate(loss, logits + first, shifts.data(),
                                  [](auto /*power*/, int64_t /*place*/) HWY_ATTR {});
    // Log too is undefined on NaN.
    hn::StoreU(hn::MulAdd(sum, hn::Zero(d), hn::Log(d, sum)), d, logs.data());
    return [&, first](int64_t lane) {
      const double labelled = logits[(loss.labels[first + lane] * loss.columns) + first + lane];
      return shifts[lane] - labelled + logs[lane];
    };
  });
}

template <typename T>
void cross_entropy_tangents(const KernelLoss<T>& loss, const T* tangent, std::span<double> out) {
  const Tag<T> d;
  const int64_t size = loss.classes * loss.columns;
  std::array<T, kMaxLanes> means{};
  collect(loss, out, [&](int64_t first) HWY_ATTR {
    auto mean = hn::Zero(d);
    for (int64_t i = first; i < size; i += loss.columns) {
      mean = hn::MulAdd(hn::LoadU(d, loss.predictions + i), hn::LoadU(d, tangent + i), mean);
    }
    hn::StoreU(mean, d, means.data());
    return [&, first](int64_t lane) {
      const double labelled = tangent[(loss.labels[first + lane] * loss.columns) + first + lane];
      return means[lane] - labelled;
    };
  });
}

/// Collects, for each example, the sum over its outputs of `term(place)`.
template <typename T, typename Term>
HWY_INLINE void collect_sums(const KernelLoss<T>& loss, std::span<double> out, const Term& term) {
  const Tag<T> d;
  std::array<T, kMaxLanes> sums{};
  collect(loss, out, [&](int64_t first) HWY_ATTR {
    auto sum = hn::Zero(d);
    for (int64_t i = first; i < loss.classes * loss.columns; i += loss.columns) {
      sum = hn::Add(sum, term(i));
    }
    hn::StoreU(sum, d, sums.data());
    return [&](int64_t lane) { return sums[lane]; };
  });
}

template <typename T>
void batch_losses(const KernelLoss<T>& loss, const T* outputs, std::span<double> out) {
  if (loss.labels != nullptr) {
    cross_entropies(loss, outputs, out);
    return;
  }
  const Tag<T> d;
  collect_sums(loss, out, [&](int64_t i) HWY_ATTR {
    const auto error = hn::Sub(hn::LoadU(d, outputs + i), hn::LoadU(d, loss.targets + i));
    return hn::Mul(error, error);
  });
}

template <typename T>
void batch_slopes(const KernelLoss<T>& loss, const T* tangent, std::span<double> out) {
  if (loss.labels != nullptr) {
    cross_entropy_tangents(loss, tangent, out);
    return;
  }
  const Tag<T> d;
  collect_sums(loss, out, [&](int64_t i) HWY_ATTR {
    const auto error = hn::Sub(hn::LoadU(d, loss.predictions + i), hn::LoadU(d, loss.targets + i));
    return hn::Mul(hn::Add(error, error), hn::LoadU(d, tangent + i));
  });
}

}  // namespace
}  // namespace fwdgrad::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fwdgrad::detail {

template <typename T>
void scaled_sum(const T* base, const T* change, double scale, std::span<T> out) {
  HWY_EXPORT_T(kAddScaled, add_scaled<T>);
  HWY_DYNAMIC_DISPATCH_T(kAddScaled)(base, change, scale, out);
}

template <typename T>
void entrywise_product(const T* left, const T* right, std::span<T> out) {
  HWY_EXPORT_T(kMultiplyEntries, multiply_entries<T>);
  HWY_DYNAMIC_DISPATCH_T(kMultiplyEntries)(left, right, out);
}

template <typename T>
double dot_product(const T* left, std::span<const T> right) {
  HWY_EXPORT_T(kSumProducts, sum_products<T>);
  return HWY_DYNAMIC_DISPATCH_T(kSumProducts)(left, right);
}

template <typename T>
void activate_sum(Nonlinearity nonlinearity, const T* base, const T* change, double scale,
                  std::span<T> out) {
  HWY_EXPORT_T(kActivate, activate<T>);
  HWY_DYNAMIC_DISPATCH_T(kActivate)(nonlinearity, base, change, scale, out);
}

template <typename T>
void KernelLoss<T>::softmax(const T* logits, T* out) const {
  HWY_EXPORT_T(kSoftmax, normalise<T>);
  HWY_DYNAMIC_DISPATCH_T(kSoftmax)(*this, logits, out);
}

template <typename T>
void KernelLoss<T>::losses(const T* logits, std::span<double> out) const {
  HWY_EXPORT_T(kLosses, batch_losses<T>);
  HWY_DYNAMIC_DISPATCH_T(kLosses)(*this, logits, out);
}

template <typename T>
void KernelLoss<T>::slopes(const T* tangent, std::span<double> out) const {
  HWY_EXPORT_T(kSlopes, batch_slopes<T>);
  HWY_DYNAMIC_DISPATCH_T(kSlopes)(*this, tangent, out);
}

template void scaled_sum(const float*, const float*, double, std::span<float>);
template void scaled_sum(const double*, const double*, double, std::span<double>);
template void entrywise_product(const float*, const float*, std::span<float>);
template void entrywise_product(const double*, const double*, std::span<double>);
template double dot_product(const float*, std::span<const float>);
template double dot_product(const double*, std::span<const double>);
template void activate_sum(Nonlinearity, const float*, const float*, double, std::span<float>);
template void activate_sum(Nonlinearity, const double*, const double*, double, std::span<double>);
template struct KernelLoss<float>;
template struct KernelLoss<double>;

}  // namespace fwdgrad::detail
#endif
