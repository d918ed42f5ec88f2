# What earlier releases promised: their estimates, their files and their programs.
target_sources(library_tests PRIVATE estimates_test.cpp state_test.cpp)

add_executable(program_0_1 program_0_1.cpp)
fwdgrad_configure_with_torch(program_0_1)
target_link_libraries(program_0_1 PRIVATE fwdgrad::fwdgrad)
add_test(NAME "A program written for release 0.1 still works" COMMAND program_0_1)

if(FWDGRAD_BUILD_APPS)
  target_sources(app_tests PRIVATE folders_test.cpp)
endif()
