#include "fwdgrad/run/reduced_offsets.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "fwdgrad/core/measurer.h"
#include "fwdgrad/noise/sampler.h"
#include "fwdgrad/runtime/rounding.h"

namespace fwdgrad::detail {
namespace {

constexpr const char* kOtherInputs =
    "a layer's inputs differ from one call of the loss to the next";

/// Returns whether `input` is further from the surveyed one than another order of summation
/// explains.
at::Tensor differs_from(const at::Tensor& input, const LayerInputs::Use& use) {
  const at::Tensor& surveyed = use.traced.input;
  if (!surveyed.is_floating_point()) {
    return input.ne(surveyed).any();
  }
  const auto largest = [](const at::Tensor& values) { return usable(values).abs_().amax(); };
  // A GPU may compute float32 layers in TF32, whose rounding is about a thousandth.
  const bool may_be_tf32 = !surveyed.is_cpu() && surveyed.scalar_type() == at::kFloat;
  const double share =
      std::max(may_be_tf32 ? 1e-2 : 0, std::sqrt(epsilon_of(use.traced.result.dtype)));
  use.tolerance = use.tolerance.defined() ? use.tolerance : largest(surveyed).mul_(share);
  return largest(input.sub(surveyed)).gt(use.tolerance);
}

/// The uses that have rows of their own in X, or with `lookups` those that have their own indices.
std::vector<const LayerUse*> distinct_uses(const LayerInputs& found, bool lookups) {
  std::vector<const LayerUse*> uses;
  int64_t first = -1;
  for (const auto& use : found.uses) {
    if ((use.traced.layer.kind == Layer::Kind::kLookup) == lookups &&
        std::exchange(first, use.first) != use.first) {
      uses.push_back(&use.traced);
    }
  }
  return uses;
}

/// One parameter's noise, held in the small coordinates of its subspace.
class SubspaceNoise final : public HeldNoise {
 public:
  SubspaceNoise(at::Tensor small, const WeightSubspace& subspace, const LayerInputs& surveyed,
                const at::Tensor& inputs_differed)
      : HeldNoise(std::move(small)),
        subspace_(subspace),
        surveyed_(surveyed),
        inputs_differed_(inputs_differed) {}

  void add_offsets(const OffsetUse& use, const at::Tensor& outputs) const override {
    TORCH_CHECK(use.number < surveyed_.uses.size() && !use.input.varies(), kOtherInputs);
    const LayerInputs::Use& expected = surveyed_.uses[use.number];
    const LayerUse& traced = expected.traced;
    TORCH_CHECK(use.layer == traced.layer && use.part == traced.weight &&
                    use.input.sizes() == traced.input.sizes(),
                kOtherInputs);
    inputs_differed_.logical_or_(differs_from(use.input.shared, expected));
    use.add_through_32_bits(outputs, [&](const at::Tensor& sums) {
      subspace_.add(use, formed(), expected.first, sums);
    });
  }

 private:
  const WeightSubspace& subspace_;
  const LayerInputs& surveyed_;
  const at::Tensor& inputs_differed_;
};

/// Factorises a layer's inputs once, even if several layers take them, as attention's do.
class Factoriser {
 public:
  std::shared_ptr<const ReducedDraw> operator()(const std::vector<const LayerUse*>& uses) {
    if (uses.empty()) {
      return nullptr;
    }
    const LayerUse& only = *uses.front();
    if (uses.size() == 1 && only_ != nullptr && only_->input.is_same(only.input) &&
        only_->layer == only.layer) {
      return latest_;
    }
    std::vector<at::Tensor> rows;
    for (const auto* use : uses) {
      // A row that is not finite spoils its own outputs anyway, and must spare the others.
      const auto input = use->input.to(c10::promoteTypes(use->input.scalar_type(), at::kFloat));
      rows.push_back(usable(use->layer.rows_of(input)));
    }
    only_ = uses.size() == 1 ? &only : nullptr;
    latest_ = std::make_shared<ReducedDraw>(only_ != nullptr ? rows.front() : at::cat(rows),
                                            ReducedDraw::Bias::kNone);
    return latest_;
  }

 private:
  const LayerUse* only_ = nullptr;
  std::shared_ptr<const ReducedDraw> latest_;
};

}  // namespace

ReducedOffsets::ReducedOffsets(OffsetSurvey survey, const Directions& dense)
    : inputs_(std::move(survey.inputs)) {
  Layout layout = dense.layout();
  inputs_differed_ = at::zeros({}, at::device(layout.device).dtype(at::kBool));
  Factoriser factorise;
  for (size_t place = 0; place < inputs_.size(); ++place) {
    LayerInputs& found = inputs_[place];
    if (!survey.dense_reasons[place].empty()) {
      found = {};
      continue;
    }
    std::vector<at::Tensor> indices;
    for (const auto* use : distinct_uses(found, /*lookups=*/true)) {
      indices.push_back(use->input.flatten());
    }
    const auto& shape = layout.entries[place].shape;
    WeightSubspace subspace(shape, found.matrix, factorise(distinct_uses(found, /*lookups=*/false)),
                            indices.empty() ? at::Tensor() : at::cat(indices));
    layout.entries[place] = {.shape = {subspace.size()},
                             .dtype = c10::promoteTypes(layout.entries[place].dtype, at::kFloat)};
    subspaces_.emplace(place, std::move(subspace));
  }
  directions = Sampler::of(dense)->directions(std::move(layout));
}

Chunk ReducedOffsets::with_offsets(Chunk chunk) const {
  for (const auto& [place, subspace] : subspaces_) {
    auto& part = chunk.parts[place];
    part =
        std::make_shared<SubspaceNoise>(part->formed(), subspace, inputs_[place], inputs_differed_);
  }
  return chunk;
}

void ReducedOffsets::verify() const { TORCH_CHECK(!inputs_differed_.item<bool>(), kOtherInputs); }

std::vector<at::Tensor> ReducedOffsets::embed(at::TensorList small) const {
  return changed(small, [&](const WeightSubspace& subspace, size_t place) {
    return subspace.embed(small[place]);
  });
}

std::vector<at::Tensor> ReducedOffsets::project(at::TensorList full) const {
  return changed(full, [&](const WeightSubspace& subspace, size_t place) {
    return subspace.project(full[place].to(directions->layout().entries[place].dtype));
  });
}

std::vector<at::Tensor> ReducedOffsets::lift(at::TensorList sums, const at::Tensor& slopes,
                                             Key key) const {
  return changed(sums, [&](const WeightSubspace& subspace, size_t place) {
    return subspace.lift(sums[place], slopes, key.fold(place));
  });
}

}  // namespace fwdgrad::detail
