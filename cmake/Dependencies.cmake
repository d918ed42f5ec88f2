# Finds what the build needs, and says what is lost with each optional package that is missing.

if(FWDGRAD_BUILD_PYTHON)
  include(${CMAKE_CURRENT_LIST_DIR}/PythonTorch.cmake)
endif()
if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/WheelDependencies.cmake)
else()
  include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)
endif()

if(FWDGRAD_DEPS)
  include(${CMAKE_CURRENT_LIST_DIR}/SuppliedDependencies.cmake)
elseif(FWDGRAD_BUILD_APPS)
  find_package(nlohmann_json 3 REQUIRED)
  find_package(fmt 9 REQUIRED)
  find_package(spdlog 1.10 REQUIRED)
  find_package(CLI11 2.4 REQUIRED)
  find_package(tomlplusplus 3.3 REQUIRED)
  find_package(indicators REQUIRED)
else()
  find_package(nlohmann_json 3 QUIET)
endif()
# LibTorch's functorch headers include it, but LibTorch does not ship it.
add_library(fwdgrad_json INTERFACE IMPORTED)
if(TARGET nlohmann_json::nlohmann_json)
  target_link_libraries(fwdgrad_json INTERFACE nlohmann_json::nlohmann_json)
else()
  target_include_directories(fwdgrad_json INTERFACE ${CMAKE_CURRENT_LIST_DIR}/no-json)
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(STATUS "fwdgrad: no OpenMP, so noise and the SIMD kernels run on one thread")
endif()

find_package(hwy 1.3 QUIET)
if(SKBUILD AND NOT hwy_FOUND)
  fwdgrad_fetch_highway()
endif()
if(NOT hwy_FOUND)
  message(WARNING "fwdgrad: no Highway 1.3 or later, so there are no SIMD kernels. Everything "
                  "works, but FG and ES on a CPU are many times slower")
endif()
# The kernels need vectors of a size known when compiling, with two lanes or more. The other
# targets left out would gain nothing over their neighbours. On Arm that leaves NEON_WITHOUT_AES,
# the only one in which GCC can construct a std::array of vectors.
set(skipped SCALAR ALL_SVE RVV NEON NEON_BF16 SSSE3 SSE4 AVX3_DL AVX3_ZEN4 AVX3_SPR AVX10_2)
list(JOIN skipped "|HWY_" skipped)
set(FWDGRAD_SIMD_TARGETS "HWY_DISABLED_TARGETS=(HWY_${skipped})")

if(NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 QUIET COMPONENTS CXX)
  if(NOT MPI_CXX_FOUND)
    message(STATUS "fwdgrad: no MPI 3 or later, so there is no fwdgrad::mpi, and the apps run as "
                   "one process only")
  endif()
endif()

if(FWDGRAD_CUDA)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
endif()

if(FWDGRAD_BUILD_APPS)
  find_package(ZLIB REQUIRED)
  find_program(FWDGRAD_GNUPLOT gnuplot)
  if(NOT FWDGRAD_GNUPLOT)
    message(STATUS "fwdgrad: no gnuplot, so the apps draw plots only if they find it on PATH")
  endif()
endif()

if(FWDGRAD_BUILD_TESTS)
  find_package(Catch2 3 QUIET)
  if(NOT Catch2_FOUND)
    message(STATUS "fwdgrad: no Catch2 3, so the tests are not built")
  elseif(FWDGRAD_DEPS)
    # For the C++ runtime beside it.
    target_link_directories(Catch2::Catch2 INTERFACE ${FWDGRAD_DEPS}/lib)
  endif()
endif()
