target_sources(library_tests PRIVATE dataset_test.cpp)
target_sources(app_tests PRIVATE idx_test.cpp)
