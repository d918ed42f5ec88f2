# These need no LibTorch of their own.
add_executable(app_tests
  convergence_rate_test.cpp
  datasets/csv_images_test.cpp
  datasets/idx_test.cpp
  datasets/stored_dataset_test.cpp
  joint_descent_test.cpp
  failures_test.cpp
  mnist_compare_methods_test.cpp
  mnist_compare_resume_test.cpp
  mnist_compare_test.cpp
  paper_figures_test.cpp
  rate_search_test.cpp
  report_test.cpp
  sweep_figures_test.cpp
  toml_text_test.cpp)
fwdgrad_configure(app_tests)
fwdgrad_add_tests(app_tests)
target_link_libraries(app_tests PRIVATE fwdgrad_apps nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_definitions(app_tests PRIVATE
  FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>" FWDGRAD_TESTS="${PROJECT_SOURCE_DIR}/tests")
add_dependencies(app_tests convergence_rate joint_descent mnist_compare paper_figures)

target_sources(library_tests PRIVATE
  ../optim/resume_test.cpp datasets/dataset_test.cpp figures_test.cpp training_test.cpp)
target_link_libraries(library_tests PRIVATE fwdgrad_apps_torch)
target_compile_definitions(library_tests PRIVATE
  FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>" FWDGRAD_MNIST="${PROJECT_SOURCE_DIR}/data/mnist")
add_dependencies(library_tests mnist_compare)

# .ci/fuzz builds these with Clang. This target gives clang-tidy their compile commands.
add_library(fuzzers OBJECT EXCLUDE_FROM_ALL ../fuzz/csv_fuzzer.cpp ../fuzz/idx_fuzzer.cpp)
fwdgrad_configure(fuzzers)
set_target_properties(fuzzers PROPERTIES UNITY_BUILD OFF)
target_link_libraries(fuzzers PRIVATE fwdgrad_apps)
