target_sources(app_tests PRIVATE
  ../apps/mnist_compare_methods_test.cpp
  ../apps/mnist_compare_resume_test.cpp
  ../apps/mnist_compare_test.cpp
  ../report/report_test.cpp
  rate_search_test.cpp
  sweep_figures_test.cpp)

target_sources(library_tests PRIVATE training_test.cpp)
target_compile_definitions(library_tests PRIVATE FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>")
add_dependencies(library_tests mnist_compare)
