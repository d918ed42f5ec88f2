// The functions by which tests/python/devices.py, through ctypes, uses the simulated device.
#include "device/simulated_device.h"

extern "C" void fwdgrad_add_simulated_device() { fwdgrad::testing::simulated_device(); }

/// Returns the number of launches since the last call.
extern "C" int fwdgrad_take_launches() {
  return static_cast<int>(fwdgrad::testing::take_launches().size());
}
