# The speed baseline. `make bench` creates it in .env/bench.
name: fwdgrad-bench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pytorch-cpu=2.14
