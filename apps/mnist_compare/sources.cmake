target_sources(fwdgrad_apps PRIVATE
  mnist_compare/experiments/cells.cpp
  mnist_compare/experiments/diagnosis_figure.cpp
  mnist_compare/experiments/extent.cpp
  mnist_compare/experiments/ledger.cpp
  mnist_compare/experiments/meter.cpp
  mnist_compare/experiments/rate_search.cpp
  mnist_compare/experiments/sweep_figures.cpp
  mnist_compare/experiments/sweep_folder.cpp
  mnist_compare/experiments/sweep_rows.cpp
  mnist_compare/experiments/tuning_figures.cpp)
target_sources(fwdgrad_apps_torch PRIVATE
  mnist_compare/experiments/examples.cpp
  mnist_compare/experiments/feasible.cpp
  mnist_compare/experiments/training.cpp)

add_executable(mnist_compare
  mnist_compare/arguments.cpp
  mnist_compare/crew.cpp
  mnist_compare/interruption.cpp
  mnist_compare/main.cpp
  mnist_compare/settings_file.cpp
  mnist_compare/sweep.cpp
  mnist_compare/unused_flags.cpp)
fwdgrad_configure_with_torch(mnist_compare)
target_link_libraries(mnist_compare PRIVATE fwdgrad_hardware)
