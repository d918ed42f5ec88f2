# One set of compiler flags for every target, so that they can share one precompiled header.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Even precompiled, LibTorch's templates cost each translation unit far more than its own code does.
option(FWDGRAD_UNITY_BUILD "Compile sources in batches, which is about three times as fast" ON)

function(fwdgrad_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set(flags -Wall -Wextra -Wpedantic -Wshadow -Winvalid-pch -fPIC -pthread)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  # CMake's own -fPIE and export macro would differ from the precompiled header's flags.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL ""
    UNITY_BUILD ${FWDGRAD_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 16)
endfunction()

function(fwdgrad_configure_with_torch target)
  fwdgrad_configure(${target})
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} REUSE_FROM fwdgrad_precompiled)
  endif()
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/precompiled.cpp CONTENT "")
add_library(fwdgrad_precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
fwdgrad_configure(fwdgrad_precompiled)
target_link_libraries(fwdgrad_precompiled PRIVATE torch)
# All of <torch/torch.h> would slow down every file, for the sake of the tests alone.
target_precompile_headers(fwdgrad_precompiled PRIVATE <torch/nn/module.h>)
