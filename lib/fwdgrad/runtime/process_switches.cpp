#include "fwdgrad/runtime/process_switches.h"

#include <mutex>
#include <tuple>
#include <vector>

namespace fwdgrad::detail {
namespace {

/// Steps on several threads overlap, so the first user changes the settings and the last one
/// restores them.
struct PrecisionSettings {
  std::mutex mutex;
  int users = 0;
  std::vector<std::tuple<at::Float32Backend, at::Float32Op, at::Float32Precision>> before;
};

PrecisionSettings precision_settings;

}  // namespace

// An operator inherits its precision from its backend, and a backend from the generic setting.
// LibTorch shows only the inherited result. Going from the top down changes just the settings that
// were made explicitly, so restoring those pins no operator to a value that it had only inherited.
FullPrecisionKernels::FullPrecisionKernels() {
  using enum at::Float32Op;
  const std::scoped_lock lock(precision_settings.mutex);
  if (precision_settings.users++ > 0) {
    return;
  }
  const auto set_to_full = [](at::Float32Backend backend, at::Float32Op op) {
    const auto precision = at::globalContext().float32Precision(backend, op);
    if (precision != at::Float32Precision::IEEE) {
      precision_settings.before.emplace_back(backend, op, precision);
      at::globalContext().setFloat32Precision(backend, op, at::Float32Precision::IEEE);
    }
  };
  set_to_full(at::Float32Backend::GENERIC, ALL);
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {ALL, CONV, RNN, MATMUL}) {
      set_to_full(backend, op);
    }
  }
}

FullPrecisionKernels::~FullPrecisionKernels() {
  const std::scoped_lock lock(precision_settings.mutex);
  if (--precision_settings.users == 0) {
    for (const auto& [backend, op, precision] : precision_settings.before) {
      at::globalContext().setFloat32Precision(backend, op, precision);
    }
    precision_settings.before.clear();
  }
}

}  // namespace fwdgrad::detail
