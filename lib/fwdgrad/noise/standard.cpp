#include "fwdgrad/noise/standard.h"

#include "fwdgrad/noise/sampler.h"

namespace fwdgrad {
namespace {

class TransformedDirections final : public Directions {
 public:
  TransformedDirections(std::shared_ptr<const Directions> base, Transform transform,
                        Transform rescaling)
      : Directions(*base, base->population()),
        base_(std::move(base)),
        transform_(std::move(transform)),
        rescale_(std::move(rescaling)) {}

  [[nodiscard]] std::vector<at::Tensor> rescale(std::vector<at::Tensor> sums) const override {
    return base_->rescale(rescale_ ? rescale_(std::move(sums)) : std::move(sums));
  }

 protected:
  [[nodiscard]] std::vector<at::Tensor> draw(int64_t first, int64_t count) const override {
    return transform_(base_->members(first, count));
  }

 private:
  std::shared_ptr<const Directions> base_;
  Transform transform_;
  Transform rescale_;
};

}  // namespace

std::shared_ptr<const Directions> draw_standard(const DrawContext& context,
                                                Distribution distribution, int64_t rank) {
  detail::check_low_rank("fwdgrad::draw_standard", distribution, rank);
  const detail::Sampler sampler{.distribution = distribution,
                                .population = context.population,
                                .key = {context.key},
                                .factors = rank};
  return sampler.directions(context.layout);
}

std::shared_ptr<const Directions> transformed(std::shared_ptr<const Directions> base,
                                              Transform transform, Transform rescale) {
  TORCH_CHECK_VALUE(base && transform, "fwdgrad::transformed: it needs directions and a function.");
  return std::make_shared<TransformedDirections>(std::move(base), std::move(transform),
                                                 std::move(rescale));
}

}  // namespace fwdgrad
