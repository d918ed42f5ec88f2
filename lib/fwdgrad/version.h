#pragma once

#include <string_view>

namespace fwdgrad {

/// The build reads the project's version from this line.
inline constexpr std::string_view kVersion = "0.3.0";

}  // namespace fwdgrad
