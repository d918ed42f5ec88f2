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

set(oldest_highway 1.0.3)  # Debian 12's.
if(SKBUILD)
  fwdgrad_provide_highway(${oldest_highway})
else()
  find_package(hwy ${oldest_highway} QUIET)
endif()
if(NOT hwy_FOUND)
  message(WARNING "fwdgrad: no Highway ${oldest_highway} or later, so there are no SIMD kernels. "
                  "Everything works, but FG and ES on a CPU are many times slower. Install "
                  "libhwy-dev with apt, or libhwy from conda-forge, and build again")
endif()
# The kernels need vectors of a size known when compiling, with two lanes or more. The other
# targets left out would gain nothing over their neighbours. On Arm that leaves NEON without AES,
# the only one in which GCC can construct a std::array of vectors.
set(skipped SCALAR SVE SVE2 SVE_256 SVE2_128 RVV SSE4)
if(hwy_VERSION VERSION_LESS 1.2)
  # The oldest releases have no SSE2, so SSSE3 is the baseline. Their NEON does without AES only if
  # they cannot ask the system about the CPU.
  set(FWDGRAD_SIMD_TARGETS HWY_WANT_SSSE3 TOOLCHAIN_MISS_SYS_AUXV_H)
else()
  set(FWDGRAD_SIMD_TARGETS "")
  list(APPEND skipped SSSE3 NEON NEON_BF16)
endif()
list(JOIN skipped "|HWY_" skipped)
# The bits below AVX3's are its successors, of which each release has more.
list(APPEND FWDGRAD_SIMD_TARGETS "HWY_DISABLED_TARGETS=(HWY_${skipped}|(HWY_AVX3-1))")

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
