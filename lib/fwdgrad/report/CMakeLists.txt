target_sources(fwdgrad_report PRIVATE
  claims.cpp
  gnuplot_script.cpp
  output_file.cpp
  plot.cpp
  process.cpp
  table.cpp)
