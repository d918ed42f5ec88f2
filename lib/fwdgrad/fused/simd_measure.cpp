#include "fwdgrad/fused/simd_measure.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <atomic>

#include "fwdgrad/fused/running_sum.h"
#include "fwdgrad/fused/simd_clean_pass.h"
#include "fwdgrad/kernels/offsets.h"
#include "fwdgrad/kernels/perceptron.h"
#include "fwdgrad/runtime/interruption.h"
#include "fwdgrad/runtime/parallel.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// The blocks' sums are added up this many values at a time, which stay in cache.
constexpr int64_t kPiece = 4096;
constexpr int64_t kPiecesPerThread = 8;

Nonlinearity nonlinearity_of(Activation activation) {
  switch (activation) {
    case Activation::kRelu:
      return Nonlinearity::kRelu;
    case Activation::kElu:
      return Nonlinearity::kElu;
    case Activation::kTanh:
      return Nonlinearity::kTanh;
    default:
      return Nonlinearity::kOther;
  }
}

/// Keeps each tensor's noise, and each thread's memory, on cache lines of its own.
int64_t whole_lines(int64_t size) { return round_up(size, 16); }

/// Only the calling thread can be interrupted. The other threads learn of it from `interrupted`.
bool must_stop(std::atomic<bool>& interrupted) {
  try {
    allow_interruption();
  } catch (...) {
    interrupted = true;
    throw;
  }
  return interrupted;
}

/// A linear function, in the form of a network.
template <typename T>
struct LinearNetwork {
  struct Part {
    /// Where the tensor starts in a member's noise.
    int64_t noise = 0;
    std::span<const T> gradient;
  };
  std::vector<Part> parts;

  [[nodiscard]] int64_t scratch_size() const { return 0; }

  void slopes(const LazyNoise<T>& noise, T* /*scratch*/, std::span<double> out) const {
    noise.draw_up_to(std::ssize(parts.front().gradient));
    out[0] = 0;
    for (const Part& part : parts) {
      out[0] += dot_product(noise.values + part.noise, part.gradient);
    }
  }
};

template <typename T>
class SimdPopulation {
 public:
  SimdPopulation(const Sampler& sampler, const Layout& layout, const Stencil& stencil)
      : sampler_(sampler), layout_(layout), stencil_(stencil) {
    for (const auto& entry : layout.entries) {
      tensors_.push_back({.start = size_, .size = entry.size()});
      size_ += whole_lines(entry.size());
    }
  }

  /// Where a tensor starts in a member's noise.
  [[nodiscard]] int64_t offset(size_t tensor) const { return tensors_[tensor].start; }

  /// Returns the values of `tensor` in order, which last as long as this object.
  const T* hold(const at::Tensor& tensor) {
    return held_.emplace_back(tensor.contiguous()).template const_data_ptr<T>();
  }

  /// `clean_loss` has a value for each problem. Any `shifts` are added to one problem's slopes.
  template <typename Network>
  Measurement run(const Network& network, const at::Tensor& clean_loss, const T* shifts = nullptr) {
    const int64_t population = sampler_.population;
    const int64_t blocks = std::min(thread_count(), population);
    const int64_t steps = std::ssize(stencil_.steps);
    const int64_t problems = clean_loss.numel();
    const int64_t workspace_size = size_ + whole_lines(network.scratch_size());
    const auto sums = clean_loss.new_empty({blocks, size_});
    const auto workspaces = clean_loss.new_empty({blocks, workspace_size});
    auto shape = clean_loss.sizes().vec();
    shape.insert(shape.begin(), population);
    const auto slopes = clean_loss.new_empty(shape);
    shape.insert(shape.begin(), steps);
    const auto losses = clean_loss.new_empty(shape);
    const T* centre = hold(clean_loss);

    std::atomic<bool> interrupted = false;
    parallel_for_each(blocks, 1, [&](int64_t block) {
      T* values = rows_of<T>(workspaces).at(block);
      T* scratch = values + size_;
      std::fill_n(rows_of<T>(sums).at(block), size_, 0);
      std::fill_n(scratch, network.scratch_size(), 0);
      RunningSum<T> sum(sampler_, tensors_, values, rows_of<T>(sums).at(block));
      const LazyNoise<T> noise{values, [&](int64_t size) { sum.draw_up_to(size); }};
      std::vector<double> readings(std::max<int64_t>(steps, 1) * problems);
      for (int64_t s = block * population / blocks; s < (block + 1) * population / blocks; ++s) {
        if (must_stop(interrupted)) {
          return;
        }
        sum.start(s);
        if (steps == 0) {
          network.slopes(noise, scratch, readings);
          readings[0] += shifts != nullptr ? shifts[s] : 0;
        } else if constexpr (requires { &Network::losses; }) {
          network.losses(noise, stencil_.steps, scratch, readings);
        }
        for (int64_t step = 0; step < steps; ++step) {
          std::copy_n(&readings[step * problems], problems,
                      losses.template data_ptr<T>() + (((step * population) + s) * problems));
        }
        const std::span own(slopes.template data_ptr<T>() + (s * problems), problems);
        read_slopes(readings, centre, own);
        sum.weigh(own);
      }
      sum.finish();
    });

    return {.loss = stencil_.sees_centre() ? clean_loss : losses.flatten(0, 1).mean(0),
            .slopes = slopes,
            .sums = total(sums),
            .losses = losses};
  }

 private:
  /// `readings` are the slopes themselves, or the losses at each step.
  void read_slopes(std::span<const double> readings, const T* centre, std::span<T> slopes) const {
    for (size_t i = 0; i < slopes.size(); ++i) {
      double slope = readings[i];
      if (!stencil_.steps.empty()) {
        const double base = stencil_.centred ? centre[i] : 0;
        slope -= stencil_.steps.size() == 2 ? readings[slopes.size() + i] : base;
        slope /= stencil_.span;
      }
      slopes[i] = static_cast<T>(slope);
    }
  }

  /// Adds up the blocks' sums in the first one's place.
  [[nodiscard]] std::vector<at::Tensor> total(const at::Tensor& sums) const {
    const auto rows = rows_of<T>(sums);
    const int64_t blocks = sums.size(0);
    const int64_t pieces = round_up(size_, kPiece) / kPiece;
    parallel_for_each(pieces, kPiecesPerThread, [&](int64_t piece) {
      const int64_t first = piece * kPiece;
      const std::span out(rows.at(0, first), std::min(kPiece, size_ - first));
      for (int64_t block = 1; block < blocks; ++block) {
        scaled_sum<T>(out.data(), rows.at(block, first), 1, out);
      }
    });
    std::vector<at::Tensor> tensors;
    for (const auto& entry : layout_.entries) {
      tensors.push_back(sums.as_strided(entry.shape, c10::contiguous_strides(entry.shape),
                                        offset(tensors.size())));
    }
    return tensors;
  }

  const Sampler& sampler_;
  const Layout& layout_;
  const Stencil& stencil_;
  std::vector<Stretch> tensors_;
  int64_t size_ = 0;
  std::vector<at::Tensor> held_;
};

}  // namespace

bool simd_applies(const PerceptronBatch& batch, const Sampler& sampler, const Stencil& stencil) {
  const bool evaluable = nonlinearity_of(batch.activation) != Nonlinearity::kOther;
  return batch.inputs.is_cpu() && batch.layers() > 1 && sampler.entrywise() &&
         !batch.loss.weights.defined() && (stencil.steps.empty() || evaluable);
}

Measurement simd_measure(const PerceptronBatch& batch, const CleanPass& pass,
                         const Sampler& sampler, const Layout& layout, const Stencil& stencil) {
  return with_type_of(batch.inputs, [&]<typename T>(T /*zero*/) {
    SimdPopulation<T> members(sampler, layout, stencil);
    const auto hidden = [&](const std::vector<at::Tensor>& tensors, size_t l) {
      return l < tensors.size() ? members.hold(tensors[l]) : nullptr;
    };
    const HeldLoss<T> loss(batch, pass.predictions);
    KernelNetwork<T> network{
        .layers = {}, .nonlinearity = nonlinearity_of(batch.activation), .loss = loss.get()};
    for (size_t l = 0; l < batch.layers(); ++l) {
      const at::Tensor& inputs = pass.noise_inputs[l];
      network.layers.push_back(
          {.inputs = batch.weight(l).size(1),
           .units = batch.weight(l).size(0),
           .weight_noise = members.offset(2 * l),
           .bias_noise = members.offset((2 * l) + 1),
           .noise_input = members.hold(by_example(inputs) ? inputs.t() : inputs),
           .by_example = by_example(inputs),
           .reduced = layout.entries[(2 * l) + 1].size() == 0,
           .weight = members.hold(batch.weight(l)),
           .bias = members.hold(batch.bias(l)),
           .before = members.hold(pass.before[l]),
           .after = hidden(pass.after, l),
           .derivative = hidden(pass.derivatives, l)});
    }
    return members.run(network, pass.loss);
  });
}

Measurement simd_measure(const PerceptronBatch& batch, const PassByExample& pass,
                         const Sampler& sampler, const Layout& layout, const Stencil& stencil) {
  return with_type_of(batch.inputs, [&]<typename T>(T /*zero*/) {
    SimdPopulation<T> members(sampler, layout, stencil);
    const HeldLoss<T> loss(batch, padded_transpose(pass.before.back().softmax(1)));
    OffsetNetwork<T> network{
        .layers = {}, .nonlinearity = nonlinearity_of(batch.activation), .loss = loss.get()};
    for (size_t l = 0; l < batch.layers(); ++l) {
      const int64_t units = batch.weight(l).size(0);
      network.layers.push_back(
          {.units = units,
           .noise = members.offset(l),
           .transposed_weight = {l > 0 ? members.hold(padded_transpose(batch.weight(l))) : nullptr,
                                 padded_columns(units)},
           .bias = members.hold(batch.bias(l)),
           .before = members.hold(pass.before[l]),
           .derivative = l + 1 < batch.layers() ? members.hold(pass.derivatives[l]) : nullptr});
    }
    return members.run(network, pass.losses);
  });
}

Measurement simd_measure_linear(at::TensorList gradient, const at::Tensor& shifts,
                                const Sampler& sampler, const Layout& layout) {
  const Stencil exact = stencil_of(Dual{});
  return with_type_of(shifts, [&]<typename T>(T /*zero*/) {
    SimdPopulation<T> members(sampler, layout, exact);
    LinearNetwork<T> network;
    for (size_t i = 0; i < gradient.size(); ++i) {
      network.parts.push_back(
          {.noise = members.offset(i),
           .gradient = std::span(members.hold(gradient[i]), gradient[i].numel())});
    }
    return members.run(network, shifts.new_zeros({}), members.hold(shifts));
  });
}

}  // namespace fwdgrad::detail
