# Loads LibTorch's CMake package, and sets FWDGRAD_CUDA if it has CUDA.

include(${CMAKE_CURRENT_LIST_DIR}/CudaDefaults.cmake)

# Global, so that a project that adds this one as a subdirectory sees LibTorch's targets too. Its
# package warns of a missing profiler library that nothing here uses.
set(log_level ${CMAKE_MESSAGE_LOG_LEVEL})
set(CMAKE_MESSAGE_LOG_LEVEL ERROR)
set(prefix_path ${CMAKE_PREFIX_PATH})
if(Torch_DIR)
  # Conda's Python package holds only links. What LibTorch needs is beside the real files.
  file(REAL_PATH ${Torch_DIR} Torch_DIR)
  # Otherwise the package would take the libraries of any other LibTorch that CMake knows of.
  cmake_path(SET torch_prefix NORMALIZE ${Torch_DIR}/../../..)
  list(PREPEND CMAKE_PREFIX_PATH ${torch_prefix})
endif()
find_package(Torch 2.10 QUIET GLOBAL)
set(CMAKE_PREFIX_PATH ${prefix_path})
set(CMAKE_MESSAGE_LOG_LEVEL ${log_level})
if(NOT Torch_FOUND)
  message(FATAL_ERROR "fwdgrad needs LibTorch or PyTorch 2.10 or later. Add its folder to "
                      "CMAKE_PREFIX_PATH, or run `make`, which installs one. "
                      "${Torch_NOT_FOUND_MESSAGE}")
endif()
file(REAL_PATH ${TORCH_LIBRARY} torch_library)
cmake_path(GET torch_library PARENT_PATH FWDGRAD_TORCH_LIBRARY_DIR)
message(STATUS "fwdgrad: LibTorch ${Torch_VERSION} in ${FWDGRAD_TORCH_LIBRARY_DIR}")
# A wheel brings NVIDIA's libraries. The linker must find those before a toolkit's, which may be older.
file(GLOB FWDGRAD_TORCH_SEARCH_PATH ${FWDGRAD_TORCH_LIBRARY_DIR}/../../nvidia/*/lib)
list(PREPEND FWDGRAD_TORCH_SEARCH_PATH ${FWDGRAD_TORCH_LIBRARY_DIR})
list(JOIN FWDGRAD_TORCH_SEARCH_PATH : FWDGRAD_TORCH_SEARCH_PATH)

if(TARGET torch_cuda)
  set(FWDGRAD_CUDA ON)
else()
  message(STATUS "fwdgrad: this LibTorch has no CUDA, so only the CPU can be used")
endif()
