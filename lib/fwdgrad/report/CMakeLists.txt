target_sources(fwdgrad_report PRIVATE
  claims.cpp
  csv_log.cpp
  file_contents.cpp
  gnuplot_script.cpp
  output_file.cpp
  plot.cpp
  process.cpp
  table.cpp)
