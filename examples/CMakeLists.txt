# Each exits with 1 unless it has learned its task, so each is a test too.
foreach(example black_box cma_es cnn lorenz own_noise own_rule policy_by_rows recurrent)
  add_executable(${example} ${example}.cpp)
  fwdgrad_configure_with_torch(${example})
  target_link_libraries(${example} PRIVATE fwdgrad::fwdgrad)
  add_test(NAME "The example ${example} learns its task" COMMAND ${example})
endforeach()

# The manual's C++ blocks, which are compiled but not run.
add_library(manual OBJECT manual.cpp)
fwdgrad_configure_with_torch(manual)
target_link_libraries(manual PRIVATE fwdgrad::fwdgrad)
