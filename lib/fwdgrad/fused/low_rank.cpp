#include "fwdgrad/fused/low_rank.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>

#include <algorithm>

#include "fwdgrad/noise/factors.h"
#include "fwdgrad/noise/sampler.h"

namespace fwdgrad::detail {
namespace {

/// A product needs many rows to reach its full speed, and malloc recycles blocks up to this size.
constexpr int64_t kLowRankChunkBytes = int64_t{8} << 20;

/// To `values`, `[members, examples, units]`, adds `step` times what the members' noise for `layer`
/// makes of `input`.
void add_noise(const at::Tensor& values, at::TensorList members, size_t layer,
               const at::Tensor& input, double step) {
  const Factors factors(members[2 * layer], values.size(2));
  values.add_(members[(2 * layer) + 1].unsqueeze(1), step);
  // A batch of products with one row or column is far slower than the same sums by element.
  const bool has_rank_one = factors.left.size(1) == 1;
  const auto inner = has_rank_one && input.size(1) == 1
                         ? (input * factors.right).sum(2, /*keepdim=*/true)
                         : input.matmul(factors.right.mT());
  if (has_rank_one) {
    values.addcmul_(inner, factors.left, step);
  } else {
    values.baddbmm_(inner, factors.left, /*beta=*/1, step * factors.scale);
  }
}

/// Values are `[members, examples, units]`, with 1 for `members` where all share them.
class LowRankEvaluator final : public Evaluator {
 public:
  LowRankEvaluator(const PerceptronBatch& batch, int64_t examples, int64_t first_member)
      : batch_(batch), inputs_(batch.inputs.unflatten(0, {-1, examples})), first_(first_member) {}

  at::Tensor centre() override { return clean().loss; }

  Tangents tangents(at::TensorList members) override {
    const int64_t count = advance(members);
    const CleanPass& pass = clean();
    const auto own = [&](const at::Tensor& columns) {
      return part(columns.t().unflatten(0, {-1, inputs_.size(1)}));
    };
    auto tangent = inputs_.new_zeros({count, inputs_.size(1), batch_.weight(0).size(0)});
    add_noise(tangent, members, 0, part(inputs_), 1);
    for (size_t l = 1; l < batch_.layers(); ++l) {
      tangent = at::linear(tangent.mul_(own(pass.derivatives[l - 1])), batch_.weight(l));
      add_noise(tangent, members, l, own(pass.after[l - 1]), 1);
    }
    return {.loss = pass.loss,
            .slopes = (tangent * own(pass.errors)).sum(2).mean(1).mul_(batch_.loss.scale)};
  }

  at::Tensor losses(at::TensorList members, const std::vector<double>& steps) override {
    const int64_t count = advance(members);
    const auto inputs = part(inputs_);
    const auto first = at::linear(inputs, batch_.weight(0), batch_.bias(0));
    auto values =
        first.expand({std::ssize(steps), count, -1, -1}).clone(at::MemoryFormat::Contiguous);
    for (size_t l = 0; l < batch_.layers(); ++l) {
      const auto input = l == 0 ? inputs.expand({values.size(0), -1, -1, -1})
                                : activate_over(batch_.activation, values);
      if (l > 0) {
        values = at::linear(input, batch_.weight(l), batch_.bias(l));
      }
      for (int64_t i = 0; i < values.size(0); ++i) {
        add_noise(values[i], members, l, input[i], steps[i]);
      }
    }
    const bool split = inputs_.size(0) > 1;
    return (split ? batch_.loss.runs(inputs_.size(1), first_, count_) : batch_.loss).of(values, -1);
  }

 private:
  const CleanPass& clean() {
    if (!pass_.loss.defined()) {
      pass_ = clean_pass(batch_, /*with_derivatives=*/true);
      // Members read one example at a time, so each example's values are stored together.
      for (auto* layers : {&pass_.after, &pass_.derivatives}) {
        for (auto& columns : *layers) {
          columns = columns.t().contiguous().t();
        }
      }
    }
    return pass_;
  }

  int64_t advance(at::TensorList members) {
    first_ += count_;
    return count_ = members.front().size(0);
  }

  /// What this chunk's members see of `all`.
  [[nodiscard]] at::Tensor part(const at::Tensor& all) const {
    return all.size(0) == 1 ? all : all.narrow(0, first_, count_);
  }

  const PerceptronBatch& batch_;
  at::Tensor inputs_;
  CleanPass pass_;
  int64_t first_;
  int64_t count_ = 0;
};

/// Its directions are the factors, and not their products.
class LowRankMeasurer final : public Measurer {
 public:
  /// Each member sees `examples` of the batch.
  LowRankMeasurer(Request request, const PerceptronBatch& batch, int64_t examples)
      : Measurer(std::move(request)), batch_(batch), examples_(examples) {}

  Measurement measure(Members members, bool with_sums) override {
    LowRankEvaluator evaluator(batch_, examples_, members.first);
    Measurement result = measure_in_chunks(evaluator, members, with_sums);
    for (size_t l = 0; l < batch_.layers(); ++l) {
      result.dense_reasons.insert(result.dense_reasons.end(), {"", "it is not a matrix"});
    }
    return result;
  }

 protected:
  void add(std::vector<at::Tensor>& sums, at::TensorList members,
           const at::Tensor& weights) const override {
    add_factor_products(sums, Layout::of(batch_.parameters), members, weights);
  }

 private:
  const PerceptronBatch& batch_;
  int64_t examples_;
};

}  // namespace

std::unique_ptr<Measurer> low_rank_measurer(Request request, const PerceptronBatch& batch,
                                            bool split_batch) {
  const int64_t population = request.directions->population();
  TORCH_CHECK_VALUE(!split_batch || batch.examples() % population == 0,
                    "fwdgrad::Estimator: split_batch gives each member as many examples, but ",
                    batch.examples(), " examples do not divide among ", population, ".");
  const int64_t examples = split_batch ? batch.examples() / population : batch.examples();
  request.directions =
      Sampler::of(*request.directions)->factor_directions(request.directions->layout());
  if (request.chunking.size == 0) {
    const auto device = batch.inputs.device();
    const int64_t activations = examples * batch.activation_bytes();
    const int64_t noise = member_bytes(request.directions->layout());
    const int64_t affordable = request.chunking.budget(device) / ((2 * noise) + (4 * activations));
    const int64_t fastest = device.is_cpu() ? kLowRankChunkBytes / activations : affordable;
    request.chunking.size = std::max<int64_t>(std::min(fastest, affordable), 1);
  }
  return std::make_unique<LowRankMeasurer>(std::move(request), batch, examples);
}

}  // namespace fwdgrad::detail
