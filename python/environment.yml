# What the Python package is tested with. `make test` creates it in .env/python. Its PyTorch is built
# on the LibTorch of ../environment.yml, so one build of the library serves both languages.
name: fwdgrad-python
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.*=cpu_mkl*
  - pybind11=3
  - scikit-build-core
  - python-build
  - pip
  - pytest
  - mypy
  - transformers=5
  - peft
  - datasets
  - pytorch-lightning
  - matplotlib-base
  # conda-forge's builds of Gymnasium and MuJoCo do not go together with the packages above.
  - pip:
      - gymnasium[mujoco]>=1.3,<2
      - mujoco==3.14.*
      # conda-forge has no torchao. With torchao 0.18 installed, PEFT 0.18 cannot add any LoRA.
      - torchao==0.17.*
