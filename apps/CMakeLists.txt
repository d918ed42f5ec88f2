# The apps' code is in two libraries, so that the tests can link it, and so that the larger part
# compiles without LibTorch. Each folder adds its sources to them. Neither is installed.
add_library(fwdgrad_apps STATIC)
fwdgrad_configure(fwdgrad_apps)
target_include_directories(fwdgrad_apps PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(fwdgrad_apps PUBLIC fwdgrad_theory fmt::fmt
  PRIVATE tomlplusplus::tomlplusplus ZLIB::ZLIB)
# The settings name the estimator's options, whose header declares functions of tensors.
target_include_directories(fwdgrad_apps SYSTEM PUBLIC
  $<TARGET_PROPERTY:torch,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(fwdgrad_apps_torch STATIC)
fwdgrad_configure_with_torch(fwdgrad_apps_torch)
target_link_libraries(fwdgrad_apps_torch PUBLIC fwdgrad fwdgrad_apps)

# Included, and not added as subdirectories, so that every program is built in this one folder.
foreach(folder support benchmark convergence_rate joint_descent mnist_compare paper_figures)
  include(${folder}/sources.cmake)
endforeach()

# The apps find their data at ../share/fwdgrad, in the build tree as in an installed one.
file(COPY ${PROJECT_SOURCE_DIR}/data/mnist DESTINATION ${PROJECT_BINARY_DIR}/share/fwdgrad)
