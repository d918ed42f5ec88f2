target_sources(fwdgrad_report PRIVATE
  cells.cpp
  method.cpp
  settings.cpp
  sweep_figures.cpp
  sweep_folder.cpp)
target_sources(fwdgrad_experiments PRIVATE
  presets.cpp
  train.cpp
  trainer.cpp)
