target_sources(mnist_compare PRIVATE mnist_compare/arguments.cpp mnist_compare/main.cpp)
