#include "fwdgrad/core/measurer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/rsub.h>

#include <algorithm>
#include <cmath>

#include "fwdgrad/runtime/interruption.h"

namespace fwdgrad::detail {
namespace {

/// Gathers chunks along one dimension. Small tensors kept from every chunk would pin the freed
/// blocks between them, so that the heap grew with the population.
class Collected {
 public:
  Collected(int64_t dim, int64_t total) : dim_(dim), total_(total) {}

  void append(const at::Tensor& chunk) {
    const int64_t count = chunk.size(dim_);
    if (count == total_) {
      all_ = chunk;
      return;
    }
    if (filled_ == 0) {
      auto shape = chunk.sizes().vec();
      shape[dim_] = total_;
      all_ = chunk.new_empty(shape);
    }
    all_.narrow(dim_, filled_, count).copy_(chunk);
    filled_ += count;
  }

  [[nodiscard]] const at::Tensor& all() const { return all_; }

 private:
  int64_t dim_;
  int64_t total_;
  int64_t filled_ = 0;
  at::Tensor all_;
};

}  // namespace

at::Tensor divisor_of(const at::Tensor& slopes) {
  // For one problem on a CPU, a plain loop counts much sooner than LibTorch's operators do.
  if (!slopes.is_cpu() || slopes.dim() != 1 || slopes.scalar_type() != at::kFloat) {
    // 1 - 0 d is 1 for a finite slope d, and NaN for any other. This counts in few GPU launches.
    const auto dtype = c10::promoteTypes(slopes.scalar_type(), at::kFloat);
    return at::rsub(slopes, 1, /*alpha=*/0).nansum(0, /*keepdim=*/false, dtype).clamp_min_(1);
  }
  const auto values = slopes.accessor<const float, 1>();
  int64_t count = 0;
  for (int64_t i = 0; i < values.size(0); ++i) {
    count += std::isfinite(values[i]) ? 1 : 0;
  }
  auto divisor = slopes.new_empty({});
  *divisor.data_ptr<float>() = static_cast<float>(std::max<int64_t>(count, 1));
  return divisor;
}

Measurement Measurer::measure_in_chunks(Evaluator& evaluator, Members members, bool with_sums,
                                        int64_t size) const {
  const Stencil& stencil = request_.stencil;
  Measurement result{.loss = stencil.centred ? evaluator.centre() : at::Tensor()};
  Collected all_slopes(/*dim=*/0, members.count);
  Collected all_losses(/*dim=*/1, members.count);
  for (int64_t done = 0; done < members.count;) {
    allow_interruption();
    size = std::min(size, members.count - done);
    Chunk chunk;
    at::Tensor slopes;
    try {
      chunk = draw({.first = members.first + done, .count = size});
      if (stencil.steps.empty()) {
        auto tangents = evaluator.tangents(chunk);
        result.loss = std::move(tangents.loss);
        slopes = std::move(tangents.slopes);
      } else {
        const auto losses = evaluator.losses(chunk, stencil.steps);
        slopes = differences(losses, result.loss, stencil);
        all_losses.append(losses);
      }
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) {
        throw;
      }
      size /= 2;
      continue;
    }
    done += size;
    all_slopes.append(slopes);
    if (with_sums) {
      add(result.sums, chunk, usable(slopes));
    }
  }
  result.slopes = all_slopes.all();
  result.losses = all_losses.all();
  if (!stencil.sees_centre()) {
    result.loss = result.losses.flatten(0, 1).mean(0);
  }
  return result;
}

std::vector<at::Tensor> Measurer::combine(Members members, const at::Tensor& coefficients) const {
  const Directions& directions = *request_.directions;
  const Layout* factors = directions.factor_layout();
  const int64_t size =
      request_.chunking.members(factors != nullptr ? *factors : directions.layout());
  std::vector<at::Tensor> sums;
  for (int64_t done = 0; done < members.count; done += size) {
    allow_interruption();
    const auto weights = usable(coefficients.slice(0, done, done + size));
    add(sums,
        directions.chunk({.first = members.first + done, .count = weights.size(0)},
                         /*lazily=*/false),
        weights);
  }
  return sums;
}

void Measurer::add(std::vector<at::Tensor>& sums, const Chunk& chunk,
                   const at::Tensor& coefficients) const {
  sums.resize(request_.directions->layout().entries.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    sums[i] = chunk.parts[i]->sum(coefficients).whole(sums[i]);
  }
}

at::Tensor differences(const at::Tensor& losses, const at::Tensor& centre, const Stencil& stencil) {
  const auto ahead = losses[0].to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
  if (stencil.steps.size() == 2) {
    return (ahead - losses[1]) / stencil.span;
  }
  return (stencil.centred ? ahead - centre : ahead) / stencil.span;
}

}  // namespace fwdgrad::detail
