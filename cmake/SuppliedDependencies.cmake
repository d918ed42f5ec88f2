# Takes the dependencies from the folder FWDGRAD_DEPS, which `make deps` fills, for a machine that
# has no packages. Only zlib and Catch2 are compiled; the rest are used as headers alone.

cmake_path(ABSOLUTE_PATH FWDGRAD_DEPS BASE_DIRECTORY ${PROJECT_SOURCE_DIR} NORMALIZE)
list(PREPEND CMAKE_PREFIX_PATH ${FWDGRAD_DEPS})
# Before LibTorch's, since a wheel holds an fmt of its own, and all sources must see the same one.
include_directories(BEFORE SYSTEM ${FWDGRAD_DEPS}/include)

# Defines `target` as the package's own CMake files would. The definitions follow `header`.
function(fwdgrad_supply target header)
  if(NOT EXISTS ${FWDGRAD_DEPS}/include/${header})
    message(FATAL_ERROR "fwdgrad: the folder of dependencies, ${FWDGRAD_DEPS}, has no "
                        "include/${header}. Fill it with `make deps` on a machine with a network.")
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_compile_definitions(${target} INTERFACE ${ARGN})
endfunction()

fwdgrad_supply(nlohmann_json::nlohmann_json nlohmann/json.hpp)
if(FWDGRAD_BUILD_APPS)
  fwdgrad_supply(fmt::fmt fmt/format.h FMT_HEADER_ONLY)
  fwdgrad_supply(spdlog::spdlog spdlog/spdlog.h FMT_HEADER_ONLY SPDLOG_FMT_EXTERNAL)
  fwdgrad_supply(CLI11::CLI11 CLI/CLI.hpp)
  fwdgrad_supply(tomlplusplus::tomlplusplus toml++/toml.h)
  fwdgrad_supply(indicators::indicators indicators/progress_bar.hpp)
endif()
