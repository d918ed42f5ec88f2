target_sources(library_tests PRIVATE dataset_test.cpp)
target_sources(app_tests PRIVATE csv_images_test.cpp idx_test.cpp stored_dataset_test.cpp)

# .ci/fuzz builds these with Clang. This target gives clang-tidy their compile commands.
add_library(fuzzers OBJECT EXCLUDE_FROM_ALL ../fuzz/csv_fuzzer.cpp ../fuzz/idx_fuzzer.cpp)
fwdgrad_configure(fuzzers)
set_target_properties(fuzzers PROPERTIES UNITY_BUILD OFF)
target_link_libraries(fuzzers PRIVATE fwdgrad_report)
