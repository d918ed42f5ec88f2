#include "fwdgrad/joint/gradientless.h"

#include <algorithm>
#include <cmath>

namespace fwdgrad {
namespace detail {

GradientlessDescent::GradientlessDescent(std::string_view name, const Block& variables,
                                         bool cache_loss, uint64_t seed)
    : ClosureOptimizer(name, {variables.unfrozen()}, seed),
      search_(block(0), std::vector<at::Tensor>{}, cache_loss) {}

double GradientlessDescent::iterate(const Objective& objective, Tally& tally) {
  return search_.sweep(objective, radii(), tally);
}

void GradientlessDescent::save_state(torch::serialize::OutputArchive& archive) const {
  search_.save(archive);
}

void GradientlessDescent::load_state(torch::serialize::InputArchive& archive) {
  search_.load(archive);
}

}  // namespace detail

namespace optim {
namespace {

constexpr std::string_view kGldSearchName = "fwdgrad::optim::GLDSearch";
constexpr std::string_view kGldFastName = "fwdgrad::optim::GLDFast";

}  // namespace

GLDSearch::GLDSearch(const detail::Block& variables, const GLDSearchOptions& options)
    : GradientlessDescent(kGldSearchName, variables, options.cache_loss, options.seed),
      radii_(detail::Radii::between(kGldSearchName, options.max_radius, options.min_radius)) {}

GLDFast::GLDFast(const detail::Block& variables, const GLDFastOptions& options)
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

}  // namespace optim
}  // namespace fwdgrad
