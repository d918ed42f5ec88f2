set(launcher ${CMAKE_CURRENT_SOURCE_DIR}/on-this-machine)
# A hang must fail, and not hold up the suite.
set(limit 300)

# Every rank runs all of these tests, in one order.
add_executable(rank_tests communicator_test.cpp disagreement_test.cpp sharding_test.cpp)
fwdgrad_configure_with_torch(rank_tests)
fwdgrad_use_simd_targets(rank_tests)
target_include_directories(rank_tests PRIVATE ..)
target_link_libraries(rank_tests PRIVATE fwdgrad::mpi MPI::MPI_CXX Catch2::Catch2WithMain)
add_dependencies(library_tests rank_tests)
foreach(ranks 1 2 3)
  add_test(NAME "The library under mpirun -n ${ranks}"
    COMMAND ${launcher} ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:rank_tests> --order decl)
  set_tests_properties("The library under mpirun -n ${ranks}" PROPERTIES
    TIMEOUT ${limit} ENVIRONMENT "OMP_NUM_THREADS=1;MKL_NUM_THREADS=1")
endforeach()

if(FWDGRAD_BUILD_APPS)
  add_executable(mpirun_tests ../apps/mnist_compare_ranks_test.cpp)
  fwdgrad_configure(mpirun_tests)
  target_include_directories(mpirun_tests PRIVATE ..)
  target_link_libraries(mpirun_tests PRIVATE fwdgrad_apps Catch2::Catch2WithMain)
  target_compile_definitions(mpirun_tests PRIVATE FWDGRAD_APPS="$<TARGET_FILE_DIR:mnist_compare>"
    FWDGRAD_LAUNCHER="${launcher}" FWDGRAD_MPIEXEC="${MPIEXEC_EXECUTABLE}")
  add_dependencies(mpirun_tests mnist_compare step_benchmark)
  add_dependencies(app_tests mpirun_tests)
  catch_discover_tests(mpirun_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT ${limit})
endif()
