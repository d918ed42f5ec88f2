#include "fwdgrad/estimator/simulated.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <random>
#include <span>

#include "fwdgrad/guesses/backprop.h"
#include "fwdgrad/noise/noise_tensor.h"

namespace fwdgrad::detail {
namespace {

at::Tensor chi_squared_like(const at::Tensor& like, int64_t degrees, Key key) {
  std::mt19937_64 engine(key.value);
  std::chi_squared_distribution<double> law(static_cast<double>(degrees));
  const auto values = at::empty(like.sizes(), at::kDouble);
  std::ranges::generate(std::span(values.data_ptr<double>(), values.numel()),
                        [&] { return law(engine); });
  return values.to(like, /*non_blocking=*/true);
}

}  // namespace

Estimate simulated_estimate(const Task& task, Variables& variables) {
  const auto [loss, g] = backpropagate(variables.context(), "fwdgrad::Backend::kSimulated");
  task.ranks.agree();
  const int64_t population = task.options.population;
  const auto length = g.norm(2, -1, /*keepdim=*/true);
  const auto share =
      chi_squared_like(length, population, task.key.fold(Purpose::kResidual)) / population;
  const auto slope = length * share.sqrt();
  const auto across = slope / std::sqrt(static_cast<double>(population));

  const auto xi = noise_tensor({.key = task.key.value}, 1, g.numel(), g.device()).view_as(g).to(g);
  const auto along = usable((xi * g).sum(-1, /*keepdim=*/true) / length / length);
  xi.mul_(across).addcmul_(g, share - (across * along)).masked_fill_(~slope.isfinite(), 0);

  Estimate result = conclude(task, variables,
                             {.measured = {.loss = loss, .slopes = slope.movedim(-1, 0)},
                              .gradients = LazyTensor::of(task.weights.split(xi))});
  result.backend = Backend::kSimulated;
  return result;
}

}  // namespace fwdgrad::detail
