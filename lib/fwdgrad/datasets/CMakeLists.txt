target_sources(fwdgrad_report PRIVATE
  csv_images.cpp
  csv_row.cpp
  data_files.cpp
  idx.cpp
  input_file.cpp
  stored_dataset.cpp)
target_sources(fwdgrad_experiments PRIVATE
  dataset.cpp)
