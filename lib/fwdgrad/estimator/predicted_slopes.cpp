#include "fwdgrad/estimator/predicted_slopes.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "fwdgrad/fused/simd_measure.h"
#include "fwdgrad/runtime/parallel.h"

namespace fwdgrad::detail {
namespace {

/// The linear function x -> m.x, whose slope along a member e is e.m, plus that member's shift.
class LinearFunction final : public Evaluator {
 public:
  LinearFunction(at::TensorList guess, at::Tensor shifts)
      : parts_(guess), shifts_(std::move(shifts)) {}

  Tangents tangents(const Chunk& chunk) override {
    const auto members = chunk.formed();
    const int64_t problem_dims = shifts_.dim() - 1;
    auto slopes = shifts_.narrow(0, chunk.members.first, chunk.members.count);
    for (size_t i = 0; i < members.size(); ++i) {
      const auto rows = flatten_past(members[i], 1 + problem_dims).to(parts_[i].dtype());
      const auto part = flatten_past(parts_[i], problem_dims);
      slopes = part.dim() == 1 ? slopes.addmv(rows, part) : slopes + (rows * part).sum(-1);
    }
    return {.loss = {}, .slopes = slopes};
  }

  // The slopes are exact, so neither of these is asked for.
  at::Tensor centre() override { TORCH_INTERNAL_ASSERT(false); }
  at::Tensor losses(const Chunk& /*chunk*/, const std::vector<double>& /*steps*/) override {
    TORCH_INTERNAL_ASSERT(false);
  }

 private:
  at::TensorList parts_;
  at::Tensor shifts_;
};

class PredictedSlopes final : public Measurer {
 public:
  PredictedSlopes(Request asked, const at::Tensor& guess, const at::Tensor& shifts)
      : Measurer(std::move(asked)),
        parts_(request().directions->layout().split(guess)),
        shifts_(shifts.to(guess.scalar_type())) {}

  Measurement measure(Members members, bool with_sums) override {
#ifdef FWDGRAD_HAS_HIGHWAY
    const Directions& directions = *request().directions;
    if (suits_kernels(members)) {
      return simd_measure_linear(parts_, shifts_.narrow(0, members.first, members.count),
                                 Sampler::of(directions)->part(members.first, members.count),
                                 directions.layout());
    }
#endif
    LinearFunction function(parts_, shifts_);
    return measure_in_chunks(function, members, with_sums, chunk_size());
  }

 private:
  /// In the kernels each thread takes whole members, and holds one's noise and a sum.
  [[nodiscard]] bool suits_kernels(Members members) const {
    const Layout& layout = request().directions->layout();
    const Sampler* sampler = Sampler::of(*request().directions);
    const auto unrounded = [&](const auto& entry) { return entry.dtype == shifts_.scalar_type(); };
    return layout.device.is_cpu() && layout.problems.empty() && sampler != nullptr &&
           sampler->entrywise() && std::ranges::all_of(layout.entries, unrounded) &&
           members.count >= thread_count() &&
           2 * thread_count() * member_bytes(layout) <= request().chunking.budget(layout.device);
  }

  std::vector<at::Tensor> parts_;
  at::Tensor shifts_;
};

}  // namespace

std::unique_ptr<Measurer> predicted_slopes(Request request, const at::Tensor& guess,
                                           const at::Tensor& shifts) {
  request.stencil = stencil_of(Dual{});
  return std::make_unique<PredictedSlopes>(std::move(request), guess, shifts);
}

}  // namespace fwdgrad::detail
