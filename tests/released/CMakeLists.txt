# What earlier releases promised: their estimates and their files.
target_sources(library_tests PRIVATE estimates_test.cpp state_test.cpp)

if(FWDGRAD_BUILD_APPS)
  target_sources(app_tests PRIVATE folders_test.cpp)
endif()
