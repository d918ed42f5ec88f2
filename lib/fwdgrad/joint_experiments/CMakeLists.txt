target_sources(fwdgrad_report PRIVATE
  sphere.cpp
  sphere_claims.cpp
  sphere_files.cpp
  tuning_claims.cpp
  tuning_files.cpp)
target_sources(fwdgrad_experiments PRIVATE
  sphere_runs.cpp
  tuning.cpp)
