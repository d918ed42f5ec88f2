target_sources(fwdgrad_report PRIVATE
  cells.cpp
  diagnosis_figure.cpp
  extent.cpp
  meter.cpp
  method.cpp
  rate_search.cpp
  settings.cpp
  sweep_figures.cpp
  sweep_folder.cpp
  sweep_rows.cpp
  tuning_figures.cpp)
target_sources(fwdgrad_experiments PRIVATE
  architecture.cpp
  examples.cpp
  feasible.cpp
  network.cpp
  presets.cpp
  script_model.cpp
  trainer.cpp
  training.cpp)
