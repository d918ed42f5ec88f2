# Everything that builds and runs fwdgrad on a CPU. `make` creates it in .env/build.
name: fwdgrad
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.*=cpu_mkl*
  - gxx_linux-64=14
  - cmake>=3.25
  - ninja=1
  - ccache=4
  - nlohmann_json=3.12
  - libhwy=1.4
  - zlib=1.3
  - cli11=2
  - tomlplusplus=3
  - spdlog=1
  - fmt=12
  - indicators=2.3
  - gnuplot=6.0
  - mpich=5.0
  - catch2=3
