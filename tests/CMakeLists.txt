include(Catch)

# For support/simd_targets.h.
function(fwdgrad_use_simd_targets target)
  if(hwy_FOUND)
    target_compile_definitions(${target} PRIVATE FWDGRAD_HAS_HIGHWAY ${FWDGRAD_SIMD_TARGETS})
    target_link_libraries(${target} PRIVATE hwy::hwy)
  endif()
endfunction()

function(fwdgrad_add_tests target)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE Catch2::Catch2WithMain)
  fwdgrad_use_simd_targets(${target})
  catch_discover_tests(${target} DISCOVERY_MODE PRE_TEST)
endfunction()

add_executable(library_tests
  diagnostics/diagnose_test.cpp
  diagnostics/spherical_trial_test.cpp
  directions/guide_test.cpp
  directions/sampler_test.cpp
  estimator/activations_test.cpp
  estimator/ask_tell_test.cpp
  estimator/cuda_test.cpp
  estimator/estimator_test.cpp
  estimator/rules_test.cpp
  estimator/simulated_test.cpp
  estimator/with_guess_test.cpp
  estimator/own_layers_test.cpp
  estimator/problems_test.cpp
  estimator/properties_test.cpp
  fused/low_rank_test.cpp
  fused/measure_perceptron_test.cpp
  fused/reduced_draw_test.cpp
  general/closure_meter_test.cpp
  general/layers_test.cpp
  general/memory_test.cpp
  general/script_test.cpp
  guesses/guesses_test.cpp
  kernels/noise_test.cpp
  kernels/product_test.cpp
  objectives/mlp_test.cpp
  objectives/quadratic_test.cpp
  optim/bfg_test.cpp
  optim/lean_es_test.cpp
  optim/optimizers_test.cpp
  theory/diagonal_test.cpp
  theory/spherical_test.cpp)
fwdgrad_configure_with_torch(library_tests)
fwdgrad_add_tests(library_tests)
target_link_libraries(library_tests PRIVATE fwdgrad)
target_compile_definitions(library_tests PRIVATE FWDGRAD_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")

if(FWDGRAD_BUILD_APPS)
  target_sources(library_tests PRIVATE optim/resume_test.cpp paper/figures_test.cpp)
  target_link_libraries(library_tests PRIVATE fwdgrad_experiments)
  target_compile_definitions(library_tests PRIVATE FWDGRAD_MNIST="${PROJECT_SOURCE_DIR}/data/mnist")

  # These need no LibTorch of their own.
  add_executable(app_tests
    apps/convergence_rate_test.cpp
    apps/paper_figures_test.cpp)
  fwdgrad_configure(app_tests)
  fwdgrad_add_tests(app_tests)
  target_link_libraries(app_tests PRIVATE fwdgrad_report nlohmann_json::nlohmann_json ZLIB::ZLIB)
  target_compile_definitions(app_tests PRIVATE FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>"
    FWDGRAD_RATES="${CMAKE_CURRENT_SOURCE_DIR}/apps/rates.csv")
  add_dependencies(app_tests convergence_rate mnist_compare paper_figures)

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
    fwdgrad_app_hardware indicators::indicators nlohmann_json::nlohmann_json ZLIB::ZLIB)

  add_subdirectory(datasets)
  add_subdirectory(experiments)
endif()
add_subdirectory(joint)
add_subdirectory(released)
if(TARGET fwdgrad_mpi AND MPIEXEC_EXECUTABLE)
  add_subdirectory(distributed)
endif()
add_subdirectory(device)
