target_sources(fwdgrad PRIVATE
  accelerated.cpp
  block.cpp
  checkpoint.cpp
  closure_optimizer.cpp
  evaluations.cpp
  gradient_feed.cpp
  gradientless.cpp
  hyperparameters.cpp
  joint_descent.cpp
  look_ahead.cpp
  radial_search.cpp
  training_step.cpp)
target_sources(fwdgrad PUBLIC FILE_SET HEADERS FILES
  accelerated.h
  block.h
  closure_optimizer.h
  evaluations.h
  gradient_feed.h
  gradientless.h
  hyperparameters.h
  joint.h
  joint_descent.h
  look_ahead.h
  look_ahead_options.h
  radial_search.h
  training_step.h)
