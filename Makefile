# A thin front on CMakePresets.json. docs/getting-started.md has the details.
#
#   make run      set up, build, and compare BP, FG and ES on MNIST; ARGS="..." passes flags
#   make figures  reproduce the paper's other figures, and check their claims
#   make test     set up, build, and run the tests of both languages
#   make test-cpp, make test-python  those of one; ARGS="..." goes to ctest or pytest
#   make sanitize the C++ tests under AddressSanitizer and UBSan, in build-sanitize/
#   make build    set up and build into build/
#   make bench    measure speed beside PyTorch, and memory
#   make gpu-bundle  build build-gpu/bundle.tar.xz, for a GPU machine that is to compile nothing
#   make gpu-check   test and time on a GPU: that bundle, or else a build with Python's PyTorch
#   make lint     check format and style
#   make deps     copy the dependencies to build-deps/, for a machine without a network
#   make clean    remove build/
#
# TORCH=/path/to/libtorch uses that LibTorch or PyTorch, and the system's compiler and packages, in
# place of the environment in .env/. With it, DEPS=build-deps replaces those packages.
# The Python package is then built and tested only if PYTHON= names the Python of that PyTorch.
# CMAKE_ARGS="..." goes to CMake.

# A job for each core, as far as memory allows: LibTorch takes about 2 GB a job.
JOBS ?= $(shell awk -v cores="$$(nproc)" '/MemTotal/ { jobs = int($$2 / 2.5e6) + 1; \
                print jobs < cores ? jobs : cores }' /proc/meminfo)

ifeq ($(MAKECMDGOALS),gpu-check)
  PYTHON ?= python3
  BUNDLE ?= $(wildcard build-gpu/bundle.tar.xz)
  ifeq ($(TORCH)$(BUNDLE),)
    TORCH := $(or $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])'), \
                  $(error make gpu-check needs PyTorch. Name a Python that has it with PYTHON=...))
  endif
endif

ifdef TORCH
  CONFIGURE := cmake --preset default -DTorch_DIR="$(TORCH)/share/cmake/Torch" \
               -DFWDGRAD_DEPS="$(DEPS)"
else
  TOOLS := .env/build/bin/
  CONFIGURE := $(TOOLS)cmake --preset conda
  PYTHON ?= $(CURDIR)/.env/python/bin/python
endif
BUILD := $(TOOLS)cmake --build build --parallel $(JOBS)

.PHONY: build run figures python test test-cpp test-python sanitize bench gpu-bundle gpu-check \
        lint deps clean configure

build: configure
	$(BUILD)

run: configure
	$(BUILD) --target mnist_compare
	build/apps/mnist_compare $(ARGS)

figures: configure
	$(BUILD) --target paper_figures
	build/apps/paper_figures $(ARGS)

# Leaves the package in build/python.
python: configure
	@test -n "$(PYTHON)" || { echo "With TORCH=, name its Python with PYTHON=." >&2; exit 1; }
ifeq ($(TORCH)$(origin PYTHON),file)
	@cmake/make-environment.sh python/environment.yml .env/python
endif
	$(CONFIGURE) -DFWDGRAD_BUILD_PYTHON=ON -DPython_EXECUTABLE="$$(command -v $(PYTHON))" $(CMAKE_ARGS)
	$(BUILD) --target fwdgrad_native

test: test-cpp $(if $(PYTHON),test-python)

# Tests share the cores, so a thread that waits must not spin.
test-cpp: build
	OMP_WAIT_POLICY=passive $(TOOLS)ctest --test-dir build --parallel $(JOBS) --output-on-failure \
	  --no-tests=error $(ARGS)

PYTEST = PYTHONPATH="$(CURDIR)/build/python" $(PYTHON) -m pytest
PYTEST_ARGS = $(if $(filter test,$(MAKECMDGOALS)),,$(ARGS))

# The simulated device needs a process of its own. ARGS=--device=simulated runs only that one.
test-python: python
	$(BUILD) --target reference_estimates simulated_device
	$(PYTEST) $(PYTEST_ARGS)
	$(if $(PYTEST_ARGS),,$(PYTEST) --device=simulated)

sanitize:
	@cmake/make-environment.sh environment.yml .env/build
	.env/build/bin/cmake --preset sanitize $(CMAKE_ARGS)
	.env/build/bin/cmake --build build-sanitize --parallel $(JOBS) --target app_tests library_tests \
	  device_tests
	ASAN_OPTIONS='suppressions="$(CURDIR)/tests/address.supp"' \
	  LSAN_OPTIONS='suppressions="$(CURDIR)/tests/leaks.supp":print_suppressions=0' \
	  .env/build/bin/ctest --test-dir build-sanitize --output-on-failure --no-tests=error $(ARGS)

# The package is built only for the project's own Python. Any other runs the baselines.
bench: $(if $(filter file,$(origin PYTHON)),python,configure)
	$(BUILD) --target rate_benchmark scale_benchmark step_benchmark
ifndef PYTHON
	@cmake/make-environment.sh python/environment.yml .env/python
endif
	PYTHONPATH="$(CURDIR)/build/python" $(or $(PYTHON),.env/python/bin/python) \
	  apps/benchmark/compare.py $(ARGS)

gpu-bundle:
	cmake/make-gpu-bundle.sh $(JOBS) $(CMAKE_ARGS)

gpu-check: $(if $(BUNDLE),,python)
	$(if $(BUNDLE),,$(BUILD) --target library_tests mnist_compare paper_figures step_benchmark)
	$(PYTHON) tests/gpu_check.py --build "$(or $(BUNDLE),build)" $(ARGS)

lint:
	JOBS=$(JOBS) .ci/lint
	JOBS=$(JOBS) .ci/tidy $(ARGS)

deps:
	@cmake/make-environment.sh environment.yml .env/build
	@cmake/copy-dependencies.sh .env/build "$(or $(DEPS),build-deps)"

clean:
	rm -rf build

# CMake keeps the compiler and packages that it first found, so another LibTorch starts afresh.
configure:
ifdef TORCH
	@test -f "$(TORCH)/share/cmake/Torch/TorchConfig.cmake" || { echo "TORCH must be the folder \
	of a LibTorch or PyTorch, but $(TORCH) has no share/cmake/Torch/TorchConfig.cmake." >&2; exit 1; }
else
	@cmake/make-environment.sh environment.yml .env/build
endif
	@echo "$(TORCH)$(DEPS)" | cmp -s - build/torch.txt || rm -rf build/CMakeCache.txt build/CMakeFiles
	@mkdir -p build && echo "$(TORCH)$(DEPS)" > build/torch.txt
	$(CONFIGURE) -DFWDGRAD_BUILD_PYTHON=OFF $(CMAKE_ARGS)
