target_sources(library_tests PRIVATE
  accelerated_test.cpp
  gradientless_test.cpp
  joint_descent_test.cpp
  look_ahead_test.cpp)

if(FWDGRAD_BUILD_APPS)
  target_sources(app_tests PRIVATE ../apps/joint_descent_test.cpp)
  add_dependencies(app_tests joint_descent)
endif()
