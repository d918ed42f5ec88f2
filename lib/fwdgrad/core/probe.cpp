#include "fwdgrad/core/probe.h"

#include <c10/util/Exception.h>

#include <cmath>

namespace fwdgrad::detail {
namespace {

double checked(const char* probe, double sigma) {
  TORCH_CHECK_VALUE(std::isfinite(sigma) && sigma > 0, "fwdgrad::", probe,
                    ": sigma must be finite and positive, but is ", sigma,
                    ". For the limit of zero sigma, use fwdgrad::Dual.");
  return sigma;
}

Stencil stencil(Dual /*probe*/) { return {}; }
Stencil stencil(DefaultProbe /*probe*/) { return {}; }

Stencil stencil(Antithetic probe) {
  return {.steps = {probe.sigma, -probe.sigma}, .span = 2 * checked("Antithetic", probe.sigma)};
}

Stencil stencil(OneSided probe) {
  return {.steps = {probe.sigma}, .centred = true, .span = checked("OneSided", probe.sigma)};
}

Stencil stencil(Plain probe) {
  return {.steps = {probe.sigma}, .span = checked("Plain", probe.sigma)};
}

}  // namespace

Stencil stencil_of(const Probe& probe) {
  return std::visit([](auto alternative) { return stencil(alternative); }, probe);
}

double sigma_of(const Probe& probe) {
  const Stencil stencil = stencil_of(probe);
  return stencil.steps.empty() ? 0 : stencil.steps.front();
}

Probe with_sigma(Probe probe, double sigma) {
  TORCH_CHECK_VALUE(sigma_of(probe) > 0,
                    "fwdgrad::Estimator: Dual takes exact slopes, and has no sigma to set. For ES, "
                    "set the probe to fwdgrad::Antithetic.");
  std::visit(
      [&](auto& alternative) {
        if constexpr (requires { alternative.sigma; }) {
          alternative.sigma = sigma;
        }
      },
      probe);
  stencil_of(probe);
  return probe;
}

}  // namespace fwdgrad::detail
