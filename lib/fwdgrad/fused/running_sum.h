// One thread's sum of slope times noise, over one member after another.
//
// A member is added only when the next one's noise is about to take its place, and the first tensor
// is replaced a piece at a time. So noise that outgrows the cache passes through it just once.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "fwdgrad/kernels/noise.h"
#include "fwdgrad/kernels/pointwise.h"
#include "fwdgrad/kernels/product.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {

/// Where a tensor lies in a member's noise.
struct Stretch {
  int64_t start = 0;
  int64_t size = 0;
};

template <typename T>
class RunningSum {
 public:
  /// `noise` and `sum` have room for `tensors`. `sum` must start as zeros.
  RunningSum(const Sampler& sampler, std::span<const Stretch> tensors, T* noise, T* sum)
      : sampler_(sampler), tensors_(tensors), noise_(noise), sum_(sum) {}

  /// Draws all of the member's noise but the first tensor's.
  void start(int64_t member) {
    member_ = member;
    drawn_ = 0;
    for (size_t i = 1; i < tensors_.size(); ++i) {
      replace(i, 0, tensors_[i].size);
    }
  }

  /// Draws at least this much of the first tensor. All of it must be drawn before `weigh`.
  void draw_up_to(int64_t size) {
    const int64_t group = values_per_group(sampler_.stream(member_, 0).noise);
    const int64_t end = std::min(round_up(size, kGroupsAtOnce * group), tensors_[0].size);
    if (end > drawn_) {
      replace(0, drawn_, end);
      drawn_ = end;
    }
  }

  /// Gives the member's slope in each problem, which must last until `finish`. Each tensor has an
  /// equal part for each problem. A slope that is not finite adds nothing.
  void weigh(std::span<const T> slopes) { slopes_ = slopes; }

  /// Adds the last member.
  void finish() {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      add(i, 0, tensors_[i].size);
    }
  }

 private:
  void replace(size_t tensor, int64_t first, int64_t end) {
    add(tensor, first, end);
    Stream stream = sampler_.stream(member_, tensor);
    stream.first_group = first / values_per_group(stream.noise);
    fill_noise(stream, std::span(noise_ + tensors_[tensor].start + first, end - first));
  }

  void add(size_t tensor, int64_t first, int64_t end) {
    if (slopes_.empty() || first == end) {
      return;
    }
    const int64_t part = tensors_[tensor].size / std::ssize(slopes_);
    for (int64_t problem = first / part; problem * part < end; ++problem) {
      const int64_t from = std::max(first, problem * part);
      const int64_t size = std::min(end, (problem + 1) * part) - from;
      if (std::isfinite(slopes_[problem])) {
        const int64_t at = tensors_[tensor].start + from;
        scaled_sum(sum_ + at, noise_ + at, slopes_[problem], std::span(sum_ + at, size));
      }
    }
  }

  const Sampler& sampler_;
  std::span<const Stretch> tensors_;
  T* noise_;
  T* sum_;
  int64_t member_ = 0;
  int64_t drawn_ = 0;
  /// Of the member before, whose noise has not all been added yet.
  std::span<const T> slopes_;
};

}  // namespace fwdgrad::detail
