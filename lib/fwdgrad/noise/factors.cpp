#include "fwdgrad/noise/factors.h"

namespace fwdgrad::detail {

void add_factor_products(std::vector<at::Tensor>& sums, const Layout& layout,
                         at::TensorList members, const at::Tensor& weights) {
  const auto cast = weights.to(layout.working_dtype());
  const double kept = sums.empty() ? 0 : 1;
  for (size_t i = 0; i < members.size(); ++i) {
    const auto& shape = layout.entries[i].shape;
    if (i == sums.size()) {
      sums.push_back(cast.new_empty(shape));
    }
    if (shape.size() < 2) {
      sums[i].view(-1).addmv_(flatten_past(members[i], 1).t(), cast, kept);
    } else {
      const Factors factors(members[i], shape.front());
      sums[i].flatten(1).addmm_(factors.weighted_left(cast), factors.right.flatten(0, 1), kept);
    }
  }
}

}  // namespace fwdgrad::detail
