#include "fwdgrad/core/measurer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/stack.h>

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
                                        int64_t activation_bytes) const {
  const Directions& directions = *request_.directions;
  const Stencil& stencil = request_.stencil;
  int64_t size = request_.chunking.members(directions.layout(), activation_bytes);
  Measurement result{.loss = stencil.centred ? evaluator.centre() : at::Tensor()};
  Collected all_slopes(/*dim=*/0, members.count);
  Collected all_losses(/*dim=*/1, members.count);
  for (int64_t done = 0; done < members.count;) {
    allow_interruption();
    size = std::min(size, members.count - done);
    evaluator.chunk_start = members.first + done;
    std::vector<at::Tensor> chunk;
    at::Tensor slopes;
    try {
      chunk = directions.members(evaluator.chunk_start, size);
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

Measurement Measurer::measure_one_by_one(
    Members members, const std::function<at::Tensor()>& centre,
    const std::function<at::Tensor(int64_t, double)>& loss_at) const {
  const Stencil& stencil = request_.stencil;
  std::vector<at::Tensor> values;
  for (const double step : stencil.steps) {
    for (int64_t member = members.first; member < members.first + members.count; ++member) {
      values.push_back(loss_at(member, step));
    }
  }
  const auto all = at::stack(values);
  const auto losses = all.unflatten(0, {std::ssize(stencil.steps), -1});
  const auto loss = stencil.centred ? centre() : all.mean(0);
  return {.loss = loss, .slopes = differences(losses, loss, stencil), .losses = losses};
}

std::vector<at::Tensor> Measurer::combine(Members members, const at::Tensor& coefficients) const {
  const Directions& directions = *request_.directions;
  const int64_t size = request_.chunking.members(directions.layout());
  std::vector<at::Tensor> sums;
  for (int64_t done = 0; done < members.count; done += size) {
    allow_interruption();
    const auto weights = usable(coefficients.slice(0, done, done + size));
    add(sums, directions.members(members.first + done, weights.size(0)), weights);
  }
  return sums;
}

void Measurer::add(std::vector<at::Tensor>& sums, at::TensorList members,
                   const at::Tensor& weights) const {
  sums.resize(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    // A sum of many 16-bit terms would lose most of its digits.
    const auto dtype = c10::promoteTypes(members[i].scalar_type(), at::kFloat);
    if (members[i].numel() == 0) {
      sums[i] = weights.new_empty(members[i].sizes().slice(1), dtype);
      continue;
    }
    const auto rows = flatten_past(members[i], weights.dim()).to(dtype);
    const auto cast = weights.to(dtype);
    if (weights.dim() == 1 && sums[i].defined()) {
      sums[i].view(-1).addmv_(rows.t(), cast);
      continue;
    }
    const auto flat = weights.dim() == 1 ? rows.t().mv(cast) : (rows * cast.unsqueeze(-1)).sum(0);
    const auto part = flat.reshape(members[i].sizes().slice(1));
    sums[i] = sums[i].defined() ? sums[i].add_(part) : part;
  }
}

std::vector<at::Tensor> mean_of(at::TensorList sums, const at::Tensor& slopes) {
  auto count = divisor_of(slopes);
  std::vector<at::Tensor> means;
  for (const auto& sum : sums) {
    count = count.to(sum.scalar_type());
    means.push_back(sum.div(count.dim() == 0 ? count : per_problem(count, sum)));
  }
  return means;
}

at::Tensor differences(const at::Tensor& losses, const at::Tensor& centre, const Stencil& stencil) {
  const auto ahead = losses[0].to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
  if (stencil.steps.size() == 2) {
    return (ahead - losses[1]) / stencil.span;
  }
  return (stencil.centred ? ahead - centre : ahead) / stencil.span;
}

}  // namespace fwdgrad::detail
