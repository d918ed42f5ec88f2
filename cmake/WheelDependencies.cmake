# What a build by pip depends on. It must work with nothing but a compiler, so it does not load
# LibTorch's CMake package, which for a CUDA wheel insists on a toolkit.

set(Torch_VERSION ${python_torch_version})
set(FWDGRAD_TORCH_LIBRARY_DIR ${python_torch_libraries})
set(FWDGRAD_TORCH_SEARCH_PATH ${python_torch_libraries})
cmake_path(GET python_torch_libraries PARENT_PATH torch_prefix)
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  ${torch_prefix}/include ${torch_prefix}/include/torch/csrc/api/include)
target_link_libraries(torch INTERFACE
  ${python_torch_libraries}/libtorch_cpu.so ${python_torch_libraries}/libc10.so)

if(python_torch_cuda)
  find_package(CUDAToolkit QUIET)
  string(REGEX MATCH "^[0-9]+" torch_cuda_major ${python_torch_cuda})
  if(CUDAToolkit_NVCC_EXECUTABLE AND CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major)
    set(FWDGRAD_CUDA ON)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    endif()
    # PyTorch has already loaded this runtime, from its own copy.
    set(CMAKE_CUDA_RUNTIME_LIBRARY None)
    target_link_libraries(torch INTERFACE ${python_torch_libraries}/libc10_cuda.so CUDA::cudart)
  else()
    message(WARNING "fwdgrad: there is no nvcc ${torch_cuda_major} to match this PyTorch, so "
                    "noise for a GPU will be drawn on the CPU, which is slow.")
  endif()
endif()

# Defines hwy::hwy from a pinned release, if that can be downloaded.
function(fwdgrad_fetch_highway)
  set(FWDGRAD_HIGHWAY_URL https://github.com/google/highway/archive/refs/tags/1.3.0.tar.gz
      CACHE STRING "Where to get the source of Highway 1.3.0, if none is installed")
  set(archive ${PROJECT_BINARY_DIR}/highway.tar.gz)
  file(DOWNLOAD ${FWDGRAD_HIGHWAY_URL} ${archive} STATUS status INACTIVITY_TIMEOUT 20 TIMEOUT 300)
  list(GET status 0 failed)
  if(failed)
    list(GET status 1 reason)
    message(STATUS "fwdgrad: could not download ${FWDGRAD_HIGHWAY_URL}: ${reason}")
    return()
  endif()
  file(SHA256 ${archive} checksum)
  if(NOT checksum STREQUAL 07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2)
    message(STATUS "fwdgrad: ${FWDGRAD_HIGHWAY_URL} is not the source of Highway 1.3.0")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR})
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  set(HWY_FORCE_STATIC_LIBS ON CACHE BOOL "")
  set(source ${PROJECT_BINARY_DIR}/highway-1.3.0)
  add_subdirectory(${source} ${PROJECT_BINARY_DIR}/highway EXCLUDE_FROM_ALL SYSTEM)
  add_library(hwy::hwy ALIAS hwy)
  install(FILES ${source}/LICENSE DESTINATION fwdgrad RENAME LICENSE.highway)
  set(hwy_FOUND ON PARENT_SCOPE)
endfunction()
