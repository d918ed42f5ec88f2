# The cases that the simulated device and the [cuda] tests share.
add_library(device_cases OBJECT cases.cpp estimator_cases.cpp optimizer_cases.cpp
  ../support/layered_models.cpp)
fwdgrad_configure_with_torch(device_cases)
target_include_directories(device_cases PUBLIC ..)
target_link_libraries(device_cases PUBLIC fwdgrad Catch2::Catch2)
target_link_libraries(library_tests PRIVATE device_cases)

# Shared, so that the Python tests can load the simulated device too.
add_library(simulated_device SHARED simulated_device.cpp simulated_device_entry.cpp)
fwdgrad_configure_with_torch(simulated_device)
target_include_directories(simulated_device PUBLIC ..)
target_link_libraries(simulated_device PUBLIC torch)

# LibTorch takes one kind of accelerator in a process, so the simulated one has a program of its own.
add_executable(device_tests simulated_device_test.cpp)
fwdgrad_configure_with_torch(device_tests)
fwdgrad_add_tests(device_tests)
target_link_libraries(device_tests PRIVATE device_cases simulated_device)

if(FWDGRAD_BUILD_APPS)
  target_sources(device_cases PRIVATE app_cases.cpp)
  target_compile_definitions(device_cases PRIVATE FWDGRAD_HAS_APPS)
  target_link_libraries(device_cases PUBLIC fwdgrad_apps_torch)
  target_sources(device_tests PRIVATE checkpoint_test.cpp)
endif()
