target_sources(fwdgrad_apps PRIVATE
  paper_figures/descents.cpp
  paper_figures/figure1.cpp
  paper_figures/figure3.cpp
  paper_figures/figure4.cpp
  paper_figures/figure5.cpp
  paper_figures/figure6.cpp
  paper_figures/figure7.cpp
  paper_figures/figure_result.cpp
  paper_figures/rate_map.cpp
  paper_figures/trials.cpp)
target_sources(fwdgrad_apps_torch PRIVATE
  paper_figures/simulator.cpp)

add_executable(paper_figures
  paper_figures/main.cpp)
fwdgrad_configure(paper_figures)
target_link_libraries(paper_figures PRIVATE fwdgrad_hardware)
