#include "fwdgrad/core/probe.h"

#include <c10/util/Exception.h>

#include <cmath>

namespace fwdgrad::detail {
namespace {

double checked(const char* probe, std::optional<double> given) {
  const double sigma = given.value_or(kUsualSigma);
  TORCH_CHECK_VALUE(std::isfinite(sigma) && sigma > 0, "fwdgrad::", probe,
                    ": sigma must be finite and positive, but is ", sigma,
                    ". For the limit of zero sigma, use fwdgrad::Dual.");
  return sigma;
}

Stencil stencil(Dual /*probe*/) { return {}; }
Stencil stencil(DefaultProbe /*probe*/) { return {}; }

Stencil stencil(Antithetic probe) {
  const double sigma = checked("Antithetic", probe.sigma);
  return {.steps = {sigma, -sigma}, .span = 2 * sigma};
}

Stencil stencil(OneSided probe) {
  const double sigma = checked("OneSided", probe.sigma);
  return {.steps = {sigma}, .centred = true, .span = sigma};
}

Stencil stencil(Plain probe) {
  const double sigma = checked("Plain", probe.sigma);
  return {.steps = {sigma}, .span = sigma};
}

}  // namespace

Stencil stencil_of(const Probe& probe) {
  return std::visit([](auto alternative) { return stencil(alternative); }, probe);
}

double sigma_of(const Probe& probe) {
  const Stencil stencil = stencil_of(probe);
  return stencil.steps.empty() ? 0 : stencil.steps.front();
}

bool lacks_sigma(const Probe& probe) {
  return std::visit(
      [](auto alternative) {
        if constexpr (requires { alternative.sigma; }) {
          return !alternative.sigma;
        }
        return false;
      },
      probe);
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
