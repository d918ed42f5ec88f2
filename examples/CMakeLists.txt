# Each exits with 1 unless it has learned its task, so each is a test too.
foreach(example black_box cma_es cnn lorenz own_noise own_rule recurrent)
  add_executable(${example} ${example}.cpp)
  fwdgrad_configure_with_torch(${example})
  target_link_libraries(${example} PRIVATE fwdgrad::fwdgrad)
  add_test(NAME "The example ${example} learns its task" COMMAND ${example})
endforeach()
