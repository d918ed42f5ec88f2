target_sources(fwdgrad_report PRIVATE
  idx.cpp)
target_sources(fwdgrad_experiments PRIVATE
  dataset.cpp)
