target_sources(fwdgrad_report PRIVATE
  claims.cpp
  csv_log.cpp
  gnuplot_script.cpp
  input_file.cpp
  output_file.cpp
  plot.cpp
  process.cpp
  table.cpp)
