target_sources(library_tests PRIVATE
  accelerated_test.cpp
  gradientless_test.cpp
  joint_descent_test.cpp
  look_ahead_test.cpp)
