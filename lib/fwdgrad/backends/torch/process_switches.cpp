#include "fwdgrad/backends/torch/process_switches.h"

#include <map>
#include <mutex>

namespace fwdgrad::detail {
namespace {

/// Steps on several threads overlap, so the first turns the switches off and the last turns them
/// on.
struct PrecisionSwitches {
  int users = 0;
  std::map<at::Float32Op, at::Float32Precision> before;
};

std::mutex precision_mutex;

PrecisionSwitches& precision_switches(at::Float32Backend backend) {
  static std::map<at::Float32Backend, PrecisionSwitches> switches;
  return switches[backend];
}

}  // namespace

FullPrecisionKernels::FullPrecisionKernels(at::Device device)
    : backend_(device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN) {
  using enum at::Float32Op;
  using enum at::Float32Precision;
  const std::scoped_lock lock(precision_mutex);
  PrecisionSwitches& switches = precision_switches(backend_);
  if (switches.users++ > 0) {
    return;
  }
  for (const auto op : {CONV, RNN, MATMUL}) {
    const auto precision = at::globalContext().float32Precision(backend_, op);
    if (precision == TF32 || precision == BF16) {
      switches.before[op] = precision;
      at::globalContext().setFloat32Precision(backend_, op, IEEE);
    }
  }
}

FullPrecisionKernels::~FullPrecisionKernels() {
  const std::scoped_lock lock(precision_mutex);
  PrecisionSwitches& switches = precision_switches(backend_);
  if (--switches.users == 0) {
    for (const auto& [op, precision] : switches.before) {
      at::globalContext().setFloat32Precision(backend_, op, precision);
    }
    switches.before.clear();
  }
}

}  // namespace fwdgrad::detail
