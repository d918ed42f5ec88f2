target_sources(fwdgrad_report PRIVATE
  csv_images.cpp
  csv_row.cpp
  data_files.cpp
  gzip_reader.cpp
  idx.cpp
  stored_dataset.cpp)
target_sources(fwdgrad_experiments PRIVATE
  dataset.cpp)
