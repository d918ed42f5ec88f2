# Builds with the environment that `make` creates from environment.yml, without activating it.

cmake_path(SET environment NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../.env/build")

set(CMAKE_CXX_COMPILER ${environment}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_MAKE_PROGRAM ${environment}/bin/ninja CACHE FILEPATH "")
list(APPEND CMAKE_PREFIX_PATH ${environment})
# The system's libraries are built for another C++ runtime.
list(APPEND CMAKE_IGNORE_PREFIX_PATH /usr /usr/local)

# ccache caches users of a precompiled header only with this sloppiness and this flag.
set(CMAKE_CXX_COMPILER_LAUNCHER ${environment}/bin/ccache sloppiness=pch_defines,time_macros
    CACHE STRING "")
set(CMAKE_CXX_FLAGS_INIT -fpch-preprocess)
