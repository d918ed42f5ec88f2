target_sources(fwdgrad_report PRIVATE
  descents.cpp
  figure1.cpp
  figure3.cpp
  figure4.cpp
  figure5.cpp
  figure6.cpp
  figure7.cpp
  figure_result.cpp
  rate_map.cpp
  trials.cpp)
target_sources(fwdgrad_experiments PRIVATE
  simulator.cpp)
