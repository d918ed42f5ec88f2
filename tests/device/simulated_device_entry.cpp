// The function by which tests/python/devices.py, through ctypes, adds the simulated device.
#include "device/simulated_device.h"

extern "C" void fwdgrad_add_simulated_device() { fwdgrad::testing::simulated_device(); }
