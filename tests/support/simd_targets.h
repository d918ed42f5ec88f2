// Runs a check on each instruction set that this CPU has.
#pragma once

#ifdef FWDGRAD_HAS_HIGHWAY
#include <hwy/targets.h>
#endif

#include <cstdint>

#include "support/catch.h"

namespace fwdgrad::testing {

template <typename Check>
void on_each_simd_target(const Check& check) {
#ifdef FWDGRAD_HAS_HIGHWAY
  struct Reset {
    ~Reset() { hwy::SetSupportedTargetsForTest(0); }
  } const reset;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO("SIMD target " << hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
#else
  check();
#endif
}

}  // namespace fwdgrad::testing
