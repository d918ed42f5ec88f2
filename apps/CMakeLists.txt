add_library(fwdgrad_app_common STATIC
  common/app.cpp common/flags.cpp common/hardware.cpp common/progress.cpp)
fwdgrad_configure(fwdgrad_app_common)
target_include_directories(fwdgrad_app_common PUBLIC .)
target_link_libraries(fwdgrad_app_common
  PUBLIC fwdgrad_experiments CLI11::CLI11 spdlog::spdlog PRIVATE indicators::indicators)

add_executable(mnist_compare mnist_compare/main.cpp mnist_compare/arguments.cpp)
add_executable(step_benchmark benchmark/step_benchmark.cpp)
foreach(app mnist_compare step_benchmark)
  fwdgrad_configure_with_torch(${app})
  target_link_libraries(${app} PRIVATE fwdgrad_app_common)
endforeach()

# The apps find their data at ../share/fwdgrad, in the build tree as in an installed one.
file(COPY ${PROJECT_SOURCE_DIR}/data/mnist DESTINATION ${PROJECT_BINARY_DIR}/share/fwdgrad)
