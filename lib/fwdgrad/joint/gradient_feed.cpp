#include "fwdgrad/joint/gradient_feed.h"

#include <ATen/core/grad_mode.h>
#include <torch/serialize/archive.h>

#include "fwdgrad/estimator/estimator.h"
#include "fwdgrad/joint/evaluations.h"

namespace fwdgrad::optim {

at::Tensor GradientFeed::backward(const Objective& objective) const {
  if (estimator_ != nullptr) {
    return estimator_->backward(objective).loss;
  }
  const at::AutoGradMode with_graph(true);
  if (function_) {
    return function_(objective);
  }
  const auto loss = objective();
  // A loss may say that it failed by returning a constant, which has no graph.
  if (detail::loss_number(loss) != detail::kFailedLoss) {
    loss.backward();
  }
  return loss.detach();
}

void GradientFeed::save(torch::serialize::OutputArchive& archive) const {
  if (estimator_ != nullptr) {
    write_nested(archive, "estimator", *estimator_);
  }
}

void GradientFeed::load(torch::serialize::InputArchive& archive) const {
  torch::serialize::InputArchive nested;
  const bool saved = archive.try_read("estimator", nested);
  TORCH_CHECK_VALUE(saved == (estimator_ != nullptr), "fwdgrad::optim::GradientFeed: ",
                    saved ? "the file holds an estimator, but this run has none."
                          : "this run has an estimator, but the file holds none.");
  if (saved) {
    estimator_->load(nested);
  }
}

}  // namespace fwdgrad::optim
