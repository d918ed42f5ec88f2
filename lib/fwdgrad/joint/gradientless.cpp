#include "fwdgrad/joint/gradientless.h"

#include <algorithm>
#include <cmath>

namespace fwdgrad::optim {
namespace {

constexpr std::string_view kGldSearchName = "fwdgrad::optim::GLDSearch";
constexpr std::string_view kGldFastName = "fwdgrad::optim::GLDFast";

}  // namespace

GradientlessDescent::GradientlessDescent(std::string_view name, const Tunables& variables,
                                         bool cache_loss, uint64_t seed)
    : ClosureOptimizer(name, {detail::Block(variables).unfrozen()}, seed),
      search_(block(0), detail::Block(std::vector<at::Tensor>{}), cache_loss) {}

double GradientlessDescent::iterate(const Objective& objective, detail::Tally& tally) {
  return search_.try_radii(objective, radii(), tally);
}

GLDSearch::GLDSearch(const Tunables& variables, const GLDSearchOptions& options)
    : GradientlessDescent(kGldSearchName, variables, options.cache_loss, options.seed),
      radii_(detail::Radii::between(kGldSearchName, options.max_radius, options.min_radius)) {}

GLDFast::GLDFast(const Tunables& variables, const GLDFastOptions& options)
    : GradientlessDescent(kGldFastName, variables, options.cache_loss, options.seed),
      radius_(options.radius),
      condition_(std::max(options.condition_number, 2.0)) {
  detail::check_positive(kGldFastName, "radius", radius_);
  TORCH_CHECK_VALUE(std::isfinite(options.condition_number) && options.condition_number >= 1,
                    kGldFastName, ": condition_number must be finite and at least 1, but is ",
                    options.condition_number, ". If you know no bound, use GLDSearch.");
}

detail::Radii GLDFast::radii() const {
  const double reach = std::ceil(std::log2(4 * std::sqrt(condition_)));
  const double period =
      std::ceil(static_cast<double>(block(0).size()) * condition_ * std::log2(condition_));
  const double halvings = std::floor(static_cast<double>(iterations()) / period);
  return {.largest = radius_ * std::exp2(reach - halvings),
          .count = (2 * static_cast<int>(reach)) + 1};
}

}  // namespace fwdgrad::optim
