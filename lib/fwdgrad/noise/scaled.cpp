#include "fwdgrad/noise/scaled.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "fwdgrad/noise/standard.h"
#include "fwdgrad/runtime/copies.h"

namespace fwdgrad {
namespace {

class ScaledDirections final : public Directions {
 public:
  ScaledDirections(const DrawContext& context, std::vector<at::Tensor> scales, bool unbiased)
      : Directions(context.layout, context.population),
        standard_(draw_standard(context)),
        scales_(std::move(scales)),
        unbiased_(unbiased) {}

  [[nodiscard]] const Directions& standard() const { return *standard_; }

  [[nodiscard]] std::vector<at::Tensor> rescale(std::vector<at::Tensor> sums) const override {
    for (size_t i = 0; unbiased_ && i < sums.size(); ++i) {
      sums[i] = sums[i].div(scales_[i]).div_(scales_[i]);
    }
    return sums;
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    auto members = standard_->members(first, count);
    for (size_t i = 0; i < members.size(); ++i) {
      members[i].mul_(scales_[i]);
    }
    return members;
  }

 private:
  std::shared_ptr<const Directions> standard_;
  std::vector<at::Tensor> scales_;
  bool unbiased_;
};

}  // namespace

void ScaledNoise::set_scales(const std::vector<at::Tensor>& scales) {
  TORCH_CHECK_VALUE(!scales.empty(), "fwdgrad::ScaledNoise: the list of scales is empty.");
  std::vector<at::Tensor> copies;
  for (const auto& scale : scales) {
    TORCH_CHECK_VALUE(scale.defined() && !scale.is_complex() &&
                          scale.isfinite().logical_and(scale.gt(0)).all().item<bool>(),
                      "fwdgrad::ScaledNoise: every scale must be finite and positive, but one of "
                      "those for tensor ",
                      copies.size(), " is not. To keep a tensor fixed, freeze it.");
    copies.push_back(scale.detach().clone());
  }
  scales_ = std::move(copies);
}

void ScaledNoise::set_scales(const std::vector<double>& scales) {
  std::vector<at::Tensor> tensors(scales.size());
  std::ranges::transform(scales, tensors.begin(),
                         [](double scale) { return at::scalar_tensor(scale, at::kDouble); });
  set_scales(tensors);
}

std::vector<at::Tensor> ScaledNoise::scales() const { return copies_of(scales_); }

std::vector<at::Tensor> ScaledNoise::scales_for(const Layout& layout) const {
  TORCH_CHECK_VALUE(scales_.size() == 1 || scales_.size() == layout.entries.size(), name(),
                    ": the list has ", scales_.size(), " scales, but the number of trainable ",
                    "tensors is ", layout.entries.size(),
                    ". For a scale for each weight, give a tensor of the parameter's shape.");
  std::vector<at::Tensor> fitted;
  for (const auto& entry : layout.entries) {
    const at::Tensor& scale = scales_[scales_.size() == 1 ? 0 : fitted.size()];
    TORCH_CHECK_VALUE(at::is_expandable_to(scale.sizes(), entry.shape), name(),
                      ": trainable tensor ", fitted.size(), " has shape ",
                      at::IntArrayRef(entry.shape), ", but its scales have ", scale.sizes(), ".");
    fitted.push_back(scale.to(layout.device, layout.working_dtype()).expand(entry.shape));
  }
  return fitted;
}

std::shared_ptr<const Directions> ScaledNoise::draw(const DrawContext& context) const {
  return std::make_shared<ScaledDirections>(context, scales_for(context.layout), traits().unbiased);
}

void ScaledNoise::update(const NoiseFeedback& feedback) {
  for (auto& scale : scales_) {
    scale = scale.to(feedback.estimate.device());
  }
}

ScaledNoise::Moments ScaledNoise::moments_of(const Directions& directions, const at::Tensor& a,
                                             const at::Tensor& b) {
  const Directions& standard = dynamic_cast<const ScaledDirections&>(directions).standard();
  const Layout& layout = standard.layout();
  const auto zeros =
      at::zeros(layout.flat_shape(), at::device(layout.device).dtype(layout.working_dtype()));
  Moments sums{.first = zeros, .second = zeros.sub(b.sum(-1, /*keepdim=*/true).to(zeros))};
  const int64_t size = detail::Chunking{}.members(layout);
  for (int64_t first = 0; first < standard.population(); first += size) {
    const int64_t count = std::min(size, standard.population() - first);
    const auto z =
        detail::flatten_and_join(standard.members(first, count), 1 + layout.problem_dims())
            .to(zeros)
            .movedim(0, -2);
    const auto sum_with = [&](const at::Tensor& weights) {
      return weights.narrow(-1, first, count).to(z).unsqueeze(-2).matmul(z).squeeze(-2);
    };
    sums.first.add_(sum_with(a));
    z.square_();
    sums.second.add_(sum_with(b));
  }
  return sums;
}

void ScaledNoise::multiply_scales(const Layout& layout, const at::Tensor& factors) {
  const double most = layout.working_dtype() == at::kDouble ? 1e150 : 1e18;
  scales_ = layout.split(layout.join(scales_for(layout)).mul_(factors).clamp_(1 / most, most));
}

}  // namespace fwdgrad
