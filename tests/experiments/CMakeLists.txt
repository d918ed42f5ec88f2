target_sources(app_tests PRIVATE
  ../apps/mnist_compare_test.cpp
  ../report/report_test.cpp
  sweep_figures_test.cpp)
