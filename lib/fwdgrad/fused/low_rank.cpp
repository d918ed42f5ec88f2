#include "fwdgrad/fused/low_rank.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>

#include <algorithm>

#include "fwdgrad/layers/layer.h"

namespace fwdgrad::detail {
namespace {

/// A product needs many rows to reach its full speed, and malloc recycles blocks up to this size.
constexpr int64_t kLowRankChunkBytes = int64_t{8} << 20;

/// To `values`, `[members, examples, units]`, adds `step` times what the members' noise for `layer`
/// makes of `input`.
void add_noise(const at::Tensor& values, const Chunk& chunk, size_t layer, const at::Tensor& input,
               double step) {
  values.add_(chunk.parts[(2 * layer) + 1]->formed().unsqueeze(1), step);
  const Stacked inputs = input.size(0) == 1 ? Stacked{.shared = input[0]} : Stacked{.each = input};
  chunk.parts[2 * layer]->add_offsets(
      {.layer = {}, .part = {.rows = values.size(2)}, .number = 0, .input = inputs, .scale = step},
      values);
}

/// Values are `[members, examples, units]`, with 1 for `members` where all share them.
class LowRankEvaluator final : public Evaluator {
 public:
  LowRankEvaluator(const PerceptronBatch& batch, int64_t examples)
      : batch_(batch), inputs_(batch.inputs.unflatten(0, {-1, examples})) {}

  at::Tensor centre() override { return clean().loss; }

  Tangents tangents(const Chunk& chunk) override {
    const CleanPass& pass = clean();
    const auto own = [&](const at::Tensor& columns) {
      return part(columns.t().unflatten(0, {-1, inputs_.size(1)}), chunk);
    };
    auto tangent =
        inputs_.new_zeros({chunk.members.count, inputs_.size(1), batch_.weight(0).size(0)});
    add_noise(tangent, chunk, 0, part(inputs_, chunk), 1);
    for (size_t l = 1; l < batch_.layers(); ++l) {
      tangent = at::linear(tangent.mul_(own(pass.derivatives[l - 1])), batch_.weight(l));
      add_noise(tangent, chunk, l, own(pass.after[l - 1]), 1);
    }
    return {.loss = pass.loss,
            .slopes = (tangent * own(pass.errors)).sum(2).mean(1).mul_(batch_.loss.scale)};
  }

  at::Tensor losses(const Chunk& chunk, const std::vector<double>& steps) override {
    const auto [first_member, count] = chunk.members;
    const auto inputs = part(inputs_, chunk);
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
        add_noise(values[i], chunk, l, input[i], steps[i]);
      }
    }
    const bool split = inputs_.size(0) > 1;
    return (split ? batch_.loss.runs(inputs_.size(1), first_member, count) : batch_.loss)
        .of(values, -1);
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

  /// What a chunk's members see of `all`.
  static at::Tensor part(const at::Tensor& all, const Chunk& chunk) {
    return all.size(0) == 1 ? all : all.narrow(0, chunk.members.first, chunk.members.count);
  }

  const PerceptronBatch& batch_;
  at::Tensor inputs_;
  CleanPass pass_;
};

class LowRankMeasurer final : public Measurer {
 public:
  /// Each member sees `examples` of the batch.
  LowRankMeasurer(Request request, const PerceptronBatch& batch, int64_t examples)
      : Measurer(std::move(request)), batch_(batch), examples_(examples) {}

  Measurement measure(Members members, bool with_sums) override {
    LowRankEvaluator evaluator(batch_, examples_);
    Measurement result = measure_in_chunks(evaluator, members, with_sums, members_at_once());
    for (size_t l = 0; l < batch_.layers(); ++l) {
      result.dense_reasons.insert(result.dense_reasons.end(), {"", "it is not a matrix"});
    }
    return result;
  }

 private:
  [[nodiscard]] int64_t members_at_once() const {
    const auto device = batch_.inputs.device();
    const int64_t activations = examples_ * batch_.activation_bytes();
    const int64_t noise = member_bytes(*request().directions->factor_layout());
    const int64_t affordable =
        request().chunking.budget(device) / ((2 * noise) + (4 * activations));
    const int64_t fastest = device.is_cpu() ? kLowRankChunkBytes / activations : affordable;
    return request().chunking.size > 0 ? request().chunking.size
                                       : std::max<int64_t>(std::min(fastest, affordable), 1);
  }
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
  return std::make_unique<LowRankMeasurer>(std::move(request), batch, examples);
}

}  // namespace fwdgrad::detail
