include(Catch)

# For support/simd_targets.h.
function(fwdgrad_use_simd_targets target)
  if(hwy_FOUND)
    target_compile_definitions(${target} PRIVATE FWDGRAD_HAS_HIGHWAY ${FWDGRAD_SIMD_TARGETS})
    target_link_libraries(${target} PRIVATE hwy::hwy)
  endif()
endfunction()

function(fwdgrad_add_tests target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${target} PRIVATE Catch2::Catch2WithMain)
  fwdgrad_use_simd_targets(${target})
  catch_discover_tests(${target} DISCOVERY_MODE PRE_TEST)
endfunction()

add_executable(library_tests
  fused/low_rank_test.cpp
  fused/perceptron_measurer_test.cpp
  fused/recogniser_test.cpp
  fused/reduced_draw_test.cpp
  trace/layers_test.cpp
  operators/operators_test.cpp
  trace/script_test.cpp
  trace/side_effects_test.cpp
  run/closure_measurer_test.cpp
  run/memory_test.cpp
  run/offsets_test.cpp
  run/stacked_rules_test.cpp
  runtime/rounding_test.cpp
  diagnostics/check_test.cpp
  diagnostics/diagnose_test.cpp
  diagnostics/spherical_trial_test.cpp
  estimator/activations_test.cpp
  estimator/ask_tell_test.cpp
  estimator/candidates_test.cpp
  estimator/cuda_test.cpp
  estimator/credit_test.cpp
  estimator/estimator_test.cpp
  estimator/found_layers_test.cpp
  estimator/named_methods_test.cpp
  estimator/own_layers_test.cpp
  estimator/problems_test.cpp
  estimator/promises_test.cpp
  estimator/properties_test.cpp
  estimator/reduced_guess_test.cpp
  estimator/simulated_test.cpp
  estimator/with_guess_test.cpp
  guesses/guesses_test.cpp
  guesses/head_backprop_test.cpp
  kernels/noise_test.cpp
  kernels/product_test.cpp
  noise/guide_test.cpp
  noise/own_noise_test.cpp
  noise/sampler_test.cpp
  noise/scaled_test.cpp
  objectives/mlp_test.cpp
  objectives/quadratic_test.cpp
  optim/bfg_test.cpp
  optim/lean_es_test.cpp
  optim/lean_layers_test.cpp
  optim/optimizers_test.cpp
  optim/snes_test.cpp
  rules/black_box_rules_test.cpp
  rules/built_in_test.cpp
  rules/own_rule_test.cpp
  support/awkward_models.cpp
  theory/diagonal_test.cpp
  theory/spherical_test.cpp
  unrolled/persistent_es_test.cpp)
fwdgrad_configure_with_torch(library_tests)
fwdgrad_add_tests(library_tests)
target_link_libraries(library_tests PRIVATE fwdgrad)
target_compile_definitions(library_tests PRIVATE FWDGRAD_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")

if(FWDGRAD_BUILD_APPS)
  add_subdirectory(apps)

  # If two headers define one name, the linker silently keeps one's members for both. Included
  # together, they fail to compile.
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/lib/*.h ${PROJECT_SOURCE_DIR}/apps/*.h)
  list(FILTER headers EXCLUDE REGEX "-inl\\.h$")
  list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN headers "" includes)
  file(CONFIGURE OUTPUT every_header.cpp CONTENT "@includes@" @ONLY)
  add_library(every_header OBJECT ${CMAKE_CURRENT_BINARY_DIR}/every_header.cpp)
  fwdgrad_configure_with_torch(every_header)
  target_link_libraries(every_header PRIVATE
    fwdgrad_hardware indicators::indicators nlohmann_json::nlohmann_json ZLIB::ZLIB)
endif()
add_subdirectory(joint)
add_subdirectory(released)
if(TARGET fwdgrad_mpi AND MPIEXEC_EXECUTABLE)
  add_subdirectory(distributed)
endif()
add_subdirectory(device)
if(FWDGRAD_BUILD_PYTHON)
  add_subdirectory(python)
endif()
