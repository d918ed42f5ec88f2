# Clang with libFuzzer, and what the readers need. `.ci/fuzz` creates it in .env/fuzz.
name: fwdgrad-fuzz
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22
  - compiler-rt=22
  - llvm-tools=22
  - libgcc-devel_linux-64=14
  - libstdcxx-devel_linux-64=14
  - zlib=1.3
  - fmt=12
