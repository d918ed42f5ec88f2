# pytest runs this program, and compares what it writes with Python's results.
add_executable(reference_estimates reference_estimates.cpp)
fwdgrad_configure_with_torch(reference_estimates)
target_link_libraries(reference_estimates PRIVATE fwdgrad)
