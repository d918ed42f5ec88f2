target_sources(app_tests PRIVATE
  ../apps/mnist_compare_methods_test.cpp
  ../apps/mnist_compare_resume_test.cpp
  ../apps/mnist_compare_test.cpp
  ../report/report_test.cpp
  rate_search_test.cpp
  sweep_figures_test.cpp)
# Release 0.1.0 wrote this folder.
target_compile_definitions(app_tests PRIVATE
  FWDGRAD_RELEASED_SWEEP="${CMAKE_CURRENT_SOURCE_DIR}/released_sweep")

target_sources(library_tests PRIVATE training_test.cpp)
target_compile_definitions(library_tests PRIVATE FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>")
add_dependencies(library_tests mnist_compare)
