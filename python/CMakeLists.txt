# The Python package. pip installs it, and a build by CMake alone leaves it in build/python.

if(NOT python_torch_version VERSION_EQUAL Torch_VERSION)
  message(FATAL_ERROR "fwdgrad: ${Python_EXECUTABLE} has PyTorch ${python_torch_version}, but the "
                      "library is being built against LibTorch ${Torch_VERSION}.")
endif()

Python_add_library(fwdgrad_native MODULE WITH_SOABI
  native/attributes.cpp
  native/black_boxes.cpp
  native/calls.cpp
  native/diagnostics.cpp
  native/errors.cpp
  native/estimator.cpp
  native/guesses.cpp
  native/joint.cpp
  native/module.cpp
  native/noise.cpp
  native/objectives.cpp
  native/options.cpp
  native/record.cpp
  native/rules.cpp
  native/sharding.cpp
  native/state.cpp
  native/theory.cpp
  native/trainer.cpp
  native/unrolled.cpp)
fwdgrad_configure(fwdgrad_native)
set(package ${CMAKE_CURRENT_BINARY_DIR}/fwdgrad)
set_target_properties(fwdgrad_native PROPERTIES OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden UNITY_BUILD_BATCH_SIZE 10)
# No time is spent in the bindings, and they compile sooner this way.
target_compile_options(fwdgrad_native PRIVATE -O1)
target_include_directories(fwdgrad_native PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(fwdgrad_native SYSTEM PRIVATE ${python_pybind11_headers})
target_link_libraries(fwdgrad_native PRIVATE fwdgrad ${python_torch_libraries}/libtorch_python.so)

file(GENERATE OUTPUT ${package}/build.json CONTENT "{
  \"torch\": \"${python_torch_version}\",
  \"cuda\": \"$<$<BOOL:${FWDGRAD_CUDA}>:${python_torch_cuda}>\",
  \"highway\": $<IF:$<BOOL:${hwy_FOUND}>,true,false>
}
")

if(SKBUILD)
  # The package imports torch first, which loads LibTorch. All else stands beside the module.
  set_target_properties(fwdgrad fwdgrad_native PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  set_property(TARGET fwdgrad PROPERTY VERSION)
  set_property(TARGET fwdgrad PROPERTY SOVERSION)
  install(TARGETS fwdgrad fwdgrad_native LIBRARY DESTINATION fwdgrad)
  install(FILES ${package}/build.json DESTINATION fwdgrad)
  if(hwy_FOUND)
    get_target_property(highway_type hwy::hwy TYPE)
    if(highway_type STREQUAL SHARED_LIBRARY)
      install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION fwdgrad
              RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
    endif()
  endif()
else()
  set_target_properties(fwdgrad_native PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/../../lib)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fwdgrad fwdgrad/*)
  file(MAKE_DIRECTORY ${package})
  foreach(name IN LISTS sources)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/fwdgrad/${name} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
