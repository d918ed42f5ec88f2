// How much memory there is, and whether an error comes from the lack of it.
#pragma once

#include <exception>

namespace fwdgrad::apps {

/// The most bytes that this process could have, with swap, on this machine or in its container.
double machine_memory();

/// Whether `error` is a failed allocation, by C++ or by LibTorch on any device.
bool is_out_of_memory(const std::exception& error);

}  // namespace fwdgrad::apps
