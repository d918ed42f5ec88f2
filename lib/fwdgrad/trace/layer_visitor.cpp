#include "fwdgrad/trace/layer_visitor.h"

namespace fwdgrad::detail {
namespace {

void require_same_layers(bool same) {
  TORCH_CHECK_VALUE(same,
                    "fwdgrad::Estimator: to perturb activations, the closure must run the same "
                    "layers on the same shapes each time. Make any choice outside it, or use "
                    "Perturb::kWeights.");
}

}  // namespace

void LayerVisitor::start() {
  products_ = 0;
  next_ = 0;
  read_.clear();
}

void LayerVisitor::finish() { require_same_layers(products_ == trace_.products()); }

void LayerVisitor::see(const Call& call) {
  if (call.facts.is_product() || call.facts.rearranges) {
    for_each_tensor(call.arguments,
                    [&](const at::Tensor& tensor) { read_.insert(tensor.unsafeGetTensorImpl()); });
  }
  const auto& uses = trace_.uses();
  if (!call.facts.is_product() || products_++ != (next_ < uses.size() ? uses[next_].product : -1)) {
    return;
  }
  const size_t number = next_++;
  require_same_layers(
      read_.contains(trace_.parameters()[uses[number].weight.place].unsafeGetTensorImpl()));
  if (call.results[0].toTensor().sizes() == uses[number].result.shape) {
    visit_(number, call);
  } else {
    // No perturbation comes before the run's first product.
    require_same_layers(skip_ && uses[number].product > 0);
    skip_(number);
  }
}

void add_to_output(const Call& call, const at::Tensor& offset) {
  const at::Tensor& output = call.results[0].toTensor();
  call.results[0] = output.add(offset.sizes() == output.sizes() ? offset : offset.view_as(output));
}

}  // namespace fwdgrad::detail
