name: fwdgrad-gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - torch==2.11.0
      - scikit-build-core
      - pytest
      - transformers==5.17.*
      - peft
      - matplotlib
