target_sources(fwdgrad_apps PRIVATE
  joint_descent/experiments/sphere.cpp
  joint_descent/experiments/sphere_claims.cpp
  joint_descent/experiments/sphere_files.cpp
  joint_descent/experiments/tuning_claims.cpp
  joint_descent/experiments/tuning_files.cpp)
target_sources(fwdgrad_apps_torch PRIVATE
  joint_descent/experiments/sphere_runs.cpp
  joint_descent/experiments/tuning.cpp)

add_executable(joint_descent
  joint_descent/main.cpp
  joint_descent/mnist.cpp
  joint_descent/sphere.cpp)
fwdgrad_configure(joint_descent)
target_link_libraries(joint_descent PRIVATE fwdgrad_hardware)
