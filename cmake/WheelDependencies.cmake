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
function(fwdgrad_download_highway)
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
  set(hwy_FOUND ON PARENT_SCOPE)
  set(hwy_VERSION 1.3.0 PARENT_SCOPE)
endfunction()

# Unpacks conda-forge's package of Highway in `folder`, if there is a tool for that.
function(fwdgrad_unpack_highway_from_conda folder)
  find_program(FWDGRAD_CONDA NAMES micromamba mamba conda $ENV{MAMBA_EXE} $ENV{CONDA_EXE})
  if(FWDGRAD_CONDA)
    execute_process(COMMAND ${FWDGRAD_CONDA} create --yes --quiet --prefix ${folder} --no-deps
                            --override-channels --channel conda-forge libhwy TIMEOUT 180)
  endif()
endfunction()

# Likewise the packages of Debian or Ubuntu, which needs no privileges.
function(fwdgrad_unpack_highway_from_apt folder)
  file(MAKE_DIRECTORY ${folder})
  execute_process(COMMAND apt-get download --quiet "^libhwy(1|1t64|-dev)$"
                  WORKING_DIRECTORY ${folder} TIMEOUT 180)
  file(GLOB packages ${folder}/*.deb)
  foreach(package IN LISTS packages)
    execute_process(COMMAND dpkg-deb --extract ${package} ${folder})
  endforeach()
endfunction()

# Looks for Highway in the given prefixes, and then in the usual places. It passes over a library
# that does not load beside PyTorch, as conda's may not with a system's older C++ runtime.
function(fwdgrad_find_highway version)
  foreach(prefix IN LISTS ARGN)
    if(EXISTS ${prefix}/lib/libhwy.so)
      execute_process(
        COMMAND ${Python_EXECUTABLE} -c "import ctypes, sys, torch; ctypes.CDLL(sys.argv[1])"
                ${prefix}/lib/libhwy.so
        ERROR_VARIABLE complaint RESULT_VARIABLE failed)
      if(failed)
        message(STATUS "fwdgrad: the Highway in ${prefix} does not load: ${complaint}")
        list(APPEND CMAKE_IGNORE_PREFIX_PATH ${prefix})
      endif()
    endif()
  endforeach()
  find_package(hwy ${version} QUIET HINTS ${ARGN})
  return(PROPAGATE hwy_FOUND hwy_VERSION CMAKE_IGNORE_PREFIX_PATH)
endfunction()

# Defines hwy::hwy from the first of these that has `version` or later: the checkout's environment,
# conda's, Python's, the system, a package registry and the pinned release.
function(fwdgrad_provide_highway version)
  get_filename_component(python_prefix ${Python_EXECUTABLE}/../.. ABSOLUTE)
  get_filename_component(python_base_prefix ${Python_STDLIB}/../.. ABSOLUTE)
  fwdgrad_find_highway(${version}
    ${PROJECT_SOURCE_DIR}/.env/build $ENV{CONDA_PREFIX} ${python_prefix} ${python_base_prefix})
  foreach(registry apt conda)
    if(NOT hwy_FOUND)
      set(folder ${PROJECT_BINARY_DIR}/highway-from-${registry})
      file(REMOVE_RECURSE ${folder})
      cmake_language(CALL fwdgrad_unpack_highway_from_${registry} ${folder})
      fwdgrad_find_highway(${version} ${folder} ${folder}/usr)
    endif()
  endforeach()
  if(hwy_FOUND)
    message(STATUS "fwdgrad: Highway ${hwy_VERSION} from ${hwy_DIR}")
    # The compiler must not see the prefix's other headers, which may be another LibTorch's.
    get_target_property(headers hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
    set(own_headers ${PROJECT_BINARY_DIR}/highway-headers)
    file(MAKE_DIRECTORY ${own_headers})
    file(CREATE_LINK ${headers}/hwy ${own_headers}/hwy SYMBOLIC)
    set_property(TARGET hwy::hwy PROPERTY INTERFACE_INCLUDE_DIRECTORIES ${own_headers})
  else()
    fwdgrad_download_highway()
  endif()
  return(PROPAGATE hwy_FOUND hwy_VERSION)
endfunction()
