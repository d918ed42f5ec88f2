# The format and style checks. `make lint` creates it in .env/lint.
name: fwdgrad-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22
  - clang-tools=22
  - ruff
