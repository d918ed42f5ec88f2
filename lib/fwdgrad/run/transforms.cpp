// Private LibTorch API: functorch, which is what Python's torch.func.vmap and jvp run on.
#include "fwdgrad/run/transforms.h"

#include <ATen/functorch/BatchedFallback.h>
#include <ATen/functorch/DynamicLayer.h>

#include "fwdgrad/runtime/heap.h"
#include "fwdgrad/trace/script.h"

namespace fwdgrad::detail {

namespace ft = at::functorch;

Transforms::Transforms(int64_t members)
    : allowed_(ft::getInplaceRequiresGradAllowed()), warned_(ft::isVmapFallbackWarningEnabled()) {
  if (members == 0) {
    return;
  }
  vmap_level_ = ft::initAndPushDynamicLayer(ft::TransformType::Vmap, c10::SymInt(members),
                                            ft::RandomnessType::Same);
  ft::initAndPushDynamicLayer(ft::TransformType::Jvp, {}, {}, {}, /*prev_fwd_grad_mode=*/true);
  keep_freed_memory();
  // cross_entropy, among others, is batched by an inner loop that warns on every call.
  ft::setVmapFallbackWarningEnabled(false);
  // Python's requires_grad_, which gradient checkpointing calls, asks for this. C++'s does not.
  ft::setInplaceRequiresGradAllowed(true);
}

Transforms::~Transforms() {
  if (vmap_level_ == 0) {
    return;
  }
  ft::setInplaceRequiresGradAllowed(allowed_);
  ft::setVmapFallbackWarningEnabled(warned_);
  ft::popDynamicLayerAndDeleteMetadata();
  ft::popDynamicLayerAndDeleteMetadata();
}

std::string batching_failure() {
  try {
    throw;
  } catch (const c10::Error& error) {
    return error.msg();
  } catch (const std::runtime_error& error) {
    if (!came_from_script(error)) {
      throw;
    }
    return error.what();
  }
}

}  // namespace fwdgrad::detail
