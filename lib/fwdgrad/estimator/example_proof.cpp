#include "fwdgrad/estimator/example_proof.h"

namespace fwdgrad::detail {

void ExampleProof::start() {
  uses_ = 0;
  holds_ = false;
  axes_.reset();
  if (model_.examples > 1) {
    axes_.emplace(model_.examples, model_);
  }
}

void ExampleProof::see(const Call& call) {
  if (!axes_) {
    return;
  }
  bool fails = axes_->follow(call.facts, call.arguments, call.results).has_value();
  // An operator such as item() takes values out of sight.
  if (!call.results.empty() && call.results[0].isScalar()) {
    for_each_tensor(call.arguments, [&](const at::Tensor& tensor) {
      fails |= axes_->of(tensor).perturbed_by.has_value();
    });
  }
  if (trace_.uses().size() > uses_) {
    uses_ = trace_.uses().size();
    const at::Tensor& output = call.results[0].toTensor();
    const int64_t rows = output.size(0);
    fails |= !is_in_order(output);
    // A layer without rows for each example, such as that of positions, takes no offsets.
    const bool looks_up = trace_.uses().back().layer.kind == Layer::Kind::kLookup;
    if (axes_ && rows % model_.examples == 0 && output.dim() > (looks_up ? 2 : 1)) {
      axes_->note(output,
                  {.dim = 0, .size = rows, .inner = rows / model_.examples, .perturbed_by = 0});
    }
  }
  if (fails) {
    axes_.reset();
  }
}

void ExampleProof::conclude(const at::Tensor& result, int64_t examples) {
  holds_ = axes_ && examples == model_.examples && is_in_order(result);
  model_.examples = examples;
  axes_.reset();
}

bool ExampleProof::is_in_order(const at::Tensor& tensor) {
  const RowAxis axis = axes_ ? axes_->of(tensor) : RowAxis();
  return !axis.perturbed_by || (axis.dim == 0 && axis.inner * model_.examples == axis.size);
}

}  // namespace fwdgrad::detail
