#include "fwdgrad/fused/activation_evaluator.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include "fwdgrad/fused/simd_measure.h"
#include "fwdgrad/runtime/heap.h"
#include "fwdgrad/runtime/simd_algebra.h"

namespace fwdgrad::detail {
namespace {

/// Orthonormal rows that span those of `weight`, the same on every device.
at::Tensor row_basis(const at::Tensor& weight) {
  const auto [q, r] = at::linalg_qr(weight.t());
  return q.mul_(r.new_ones({}).copysign(r.diagonal())).t();
}

/// Adds `term` to `sum`, which may be undefined for zero, and is changed in place if not.
at::Tensor accumulate(const at::Tensor& sum, const at::Tensor& term) {
  return sum.defined() ? sum.add_(term) : term;
}

}  // namespace

ActivationEvaluator::ActivationEvaluator(const PerceptronBatch& batch, Perturb perturb)
    : batch_(batch),
      perturb_(perturb),
      layout_{.entries = {}, .problems = {batch.examples()}, .device = batch.inputs.device()},
      inputs_{batch.inputs},
      bases_(batch.layers()),
      onward_(batch.layers()) {
  keep_freed_memory();
  for (size_t l = 0; l < batch.layers(); ++l) {
    before_.push_back(
        large_product(batch.weight(l), inputs_[l].t()).t().contiguous().add_(batch.bias(l)));
    if (hidden(l)) {
      inputs_.push_back(activate(batch.activation, before_[l]));
      derivatives_.push_back(derivative(batch.activation, before_[l], inputs_[l + 1]));
      const auto& next = batch.weight(l + 1);
      if (perturb == Perturb::kTranspose) {
        bases_[l] = next;
      } else if (perturb == Perturb::kRange && next.size(0) < next.size(1)) {
        bases_[l] = row_basis(next);
        onward_[l] = bases_[l].mm(next.t());
      }
    }
    const int64_t coordinates = bases_[l].defined() ? bases_[l].size(0) : before_[l].size(1);
    layout_.entries.push_back(
        {.shape = {batch.examples(), coordinates}, .dtype = batch.inputs.scalar_type()});
  }
  losses_ = -labelled(logits().log_softmax(1));
}

Evaluator::Tangents ActivationEvaluator::tangents(const Chunk& chunk) {
  const auto members = chunk.formed();
  at::Tensor tangent;  // Of each layer's output. It stays undefined while it is zero.
  for (size_t l = 0; hidden(l); ++l) {
    if (before_activation(l)) {
      tangent = accumulate(tangent, shift(l, members[l]));
    }
    if (tangent.defined()) {
      tangent =
          tangent.is_same(members[l]) ? tangent * derivatives_[l] : tangent.mul_(derivatives_[l]);
    }
    if (!before_activation(l) && !onward_[l].defined()) {
      tangent = accumulate(tangent, members[l]);
    }
    if (tangent.defined()) {
      tangent = at::linear(tangent, batch_.weight(l + 1));
    }
    if (onward_[l].defined()) {
      tangent = accumulate(tangent, members[l].matmul(onward_[l]));
    }
  }
  tangent = accumulate(tangent, members.back());
  return {.loss = losses_, .slopes = (tangent * logits().softmax(1)).sum(2) - labelled(tangent)};
}

at::Tensor ActivationEvaluator::losses(const Chunk& chunk, const std::vector<double>& steps) {
  const auto members = chunk.formed();
  std::vector<at::Tensor> rows;
  for (const double step : steps) {
    auto values = before_[0];
    for (size_t l = 0; hidden(l); ++l) {
      if (before_activation(l)) {
        values = values.add(shift(l, members[l]), step);
      }
      values = activate(batch_.activation, values);
      if (!before_activation(l) && !onward_[l].defined()) {
        values = values.add(members[l], step);
      }
      values = at::linear(values, batch_.weight(l + 1), batch_.bias(l + 1));
      if (onward_[l].defined()) {
        values = values.add(members[l].matmul(onward_[l]), step);
      }
    }
    rows.push_back(labelled(values.add(members.back(), step).log_softmax(2)));
  }
  return -at::stack(rows);
}

std::optional<Measurement> ActivationEvaluator::measure_in_kernels(
    [[maybe_unused]] const Request& request, [[maybe_unused]] Members members) const {
#ifdef FWDGRAD_HAS_HIGHWAY
  const Sampler* sampler = Sampler::of(*request.directions);
  if (perturb_ == Perturb::kActivations && sampler != nullptr &&
      simd_applies(batch_, *sampler, request.stencil)) {
    return simd_measure(batch_, {.before = before_, .derivatives = derivatives_, .losses = losses_},
                        sampler->part(members.first, members.count), layout_, request.stencil);
  }
#endif
  return std::nullopt;
}

std::vector<at::Tensor> ActivationEvaluator::position() const {
  std::vector<at::Tensor> parts;
  for (size_t l = 0; l < batch_.layers(); ++l) {
    const auto& values = before_activation(l) ? before_[l] : inputs_[l + 1];
    parts.push_back(bases_[l].defined() ? at::linear(values, bases_[l]) : values);
  }
  return parts;
}

std::vector<at::Tensor> ActivationEvaluator::gates() const {
  std::vector<at::Tensor> parts;
  for (size_t l = 0; l < batch_.layers(); ++l) {
    const bool gated =
        perturb_ == Perturb::kActivations && hidden(l) && batch_.activation == Activation::kRelu;
    parts.push_back(gated ? derivatives_[l] : losses_.new_ones(layout_.entries[l].shape));
  }
  return parts;
}

at::Tensor ActivationEvaluator::delta(size_t layer, const at::Tensor& coordinates) const {
  const auto units = bases_[layer].defined() ? coordinates.matmul(bases_[layer]) : coordinates;
  const auto factors = mask(layer);
  return factors.defined() ? units * factors : units;
}

at::Tensor ActivationEvaluator::delta_gain(size_t layer) const {
  const auto factors = mask(layer);
  const auto squares = factors.defined() ? factors.square() : at::ones_like(before_[layer]);
  return bases_[layer].defined() ? squares.mv(bases_[layer].square().sum(0)) : squares.sum(1);
}

std::vector<at::Tensor> ActivationEvaluator::gradients(at::TensorList coordinates) const {
  std::vector<at::Tensor> result;
  for (size_t l = 0; l < batch_.layers(); ++l) {
    // An example that failed has coordinates of zero, and must add nothing whatever its input.
    const auto deltas = delta(l, coordinates[l] / batch_.examples()).nan_to_num_(0, 0, 0);
    result.insert(
        result.end(),
        {large_product(deltas.t(), inputs_[l].nan_to_num(0, 0, 0)).contiguous(), deltas.sum(0)});
  }
  return result;
}

at::Tensor ActivationEvaluator::shift(size_t layer, const at::Tensor& coordinates) const {
  return perturb_ == Perturb::kTranspose ? delta(layer, coordinates) : coordinates;
}

at::Tensor ActivationEvaluator::mask(size_t layer) const {
  const bool known = perturb_ != Perturb::kActivations || batch_.activation == Activation::kRelu;
  return hidden(layer) && known ? derivatives_[layer] : at::Tensor();
}

at::Tensor ActivationEvaluator::labelled(const at::Tensor& values) const {
  return values.gather(-1, batch_.loss.labels.unsqueeze(1).expand_as(values.narrow(-1, 0, 1)))
      .squeeze(-1);
}

}  // namespace fwdgrad::detail
