# Every target does its own set-up. Python packages go into $(VENV), and builds into $(BUILD).
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
DIST ?= dist
WAYS ?= wheel oldest-torch sdist git
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14

export CMAKE_GENERATOR ?= Ninja
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

python := $(abspath $(VENV))/bin/python
need := scripts/need_packages.sh
compiler_packages := g++ cmake ninja-build
test_packages := $(compiler_packages) libgtest-dev libgmock-dev
cpp_files = $(shell find $(wildcard $(1)) -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
library_files := CMakeLists.txt $(shell find $(wildcard bindings cmake include src) -type f)
all_cpp_files = $(call cpp_files,bindings examples include src tests)
configure = cmake -S . -B $(BUILD)/$(1) --log-level=WARNING -DATTENTION_GRID_TESTS=ON -DATTENTION_GRID_CUDA=OFF
ctest = ctest --test-dir $(BUILD)/$(1) --parallel $(JOBS) --output-on-failure --no-tests=error

.PHONY: help demo bench targets test test-cpp test-python test-slow test-sanitize test-threads test-clang \
        test-architectures test-neon test-install build-cpp cuda-check lint lint-python lint-cpp format docs dist \
        test-avx512 macos-check sdist wheel wheel-time clean
.NOTPARALLEL:

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

demo: ## Install into .venv, then show what this machine gains over PyTorch
	@echo "Installing into $(VENV). The first time takes several minutes; $(BUILD)/demo.log has the details."
	@mkdir -p $(BUILD) && $(MAKE) $(VENV)/.bench > $(BUILD)/demo.log 2>&1 || { cat $(BUILD)/demo.log; exit 1; }
	@$(VENV)/bin/attentiongrid demo

bench: $(VENV)/.bench ## Run the whole benchmark, or a part: make bench ARGS='--mechanism decode'
	$(VENV)/bin/attentiongrid bench $(ARGS)

targets: $(VENV)/.bench ## The same, and say which rows meet their targets
	$(python) benchmarks/verdicts.py $(ARGS)

test: test-cpp test-python ## Run the C++ and Python tests

test-cpp: build-cpp
	$(call ctest,release) --label-exclude slow

# Idle threads must sleep, or the processes would take each other's cores.
test-python: $(VENV)/.dev
	OMP_WAIT_POLICY=PASSIVE $(python) -m pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

test-slow: build-cpp $(VENV)/.dev ## Run all tests, also those that need minutes or many gigabytes
	$(call ctest,release)
	$(python) -m pytest -m 'slow or not slow'

test-architectures: $(VENV)/.dev ## Compare every transformers architecture with eager, or some: ARGS='llama t5'
	$(python) tests/python/sweep_architectures.py --jobs $(JOBS) --results $(BUILD)/architectures.json $(ARGS)

build-cpp:
	@$(need) $(test_packages)
	$(call configure,release) -DCMAKE_BUILD_TYPE=Release
	cmake --build $(BUILD)/release

test-sanitize: ## Run the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@$(need) $(test_packages)
	$(call configure,sanitize) -DATTENTION_GRID_SANITIZE=ON \
	    -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE='-O1 -g1'
	cmake --build $(BUILD)/sanitize
	$(call ctest,sanitize) --label-exclude slow

test-threads: ## Run the thread pool and every op's workers under ThreadSanitizer
	@$(need) $(test_packages)
	$(call configure,threads) -DATTENTION_GRID_SANITIZE_THREADS=ON -DCMAKE_BUILD_TYPE=Release
	cmake --build $(BUILD)/threads --target attention_grid_tests
	ATTENTIONGRID_ISA=baseline $(BUILD)/threads/tests/cpp/attention_grid_tests \
	    --gtest_filter='Thread*:-*Forked*'

test-clang: ## Build the CPU's C++ tests with clang 14 and run them
	@$(need) $(test_packages) clang-14
	$(call configure,clang) -DCMAKE_CXX_COMPILER=clang++-14
	cmake --build $(BUILD)/clang --target attention_grid_tests
	$(call ctest,clang) --label-exclude slow --exclude-regex '^(Cuda|Avx512Model)'

test-neon: ## Cross-build the C++ tests for aarch64 and run them under qemu-user
	@$(need) cmake ninja-build g++-aarch64-linux-gnu qemu-user googletest
	scripts/test_neon.sh $(BUILD)/aarch64 --parallel $(JOBS)

test-avx512: build-cpp ## Run some C++ tests on the AVX-512 kernels under Bochs, or others: ARGS='Aft.*'
	@$(need) bochs bochs-term bochsbios vgabios busybox-static genisoimage isolinux syslinux-common
	scripts/test_avx512.sh $(BUILD)/release/tests/cpp/attention_grid_tests $(BUILD)/bochs '$(ARGS)'

macos-check: $(VENV)/.build ## Cross-compile the library and the extension for macOS on arm64
	$(python) -m pip install --quiet ziglang==0.15.2
	PATH=$(dir $(python)):$$PATH cmake -S . -B $(BUILD)/macos --log-level=WARNING \
	    --toolchain scripts/macos.cmake -DATTENTION_GRID_CUDA=OFF -DATTENTION_GRID_PYTHON=ON \
	    -DPython_EXECUTABLE=$(python)
	cmake --build $(BUILD)/macos

cuda-check: ## Compile the CUDA kernels for sm_80 and sm_90a and check for spills; needs nvcc but no GPU
	@$(need) $(compiler_packages)
	cmake -S . -B $(BUILD)/cuda --log-level=WARNING -DATTENTION_GRID_TESTS=OFF \
	    -DATTENTION_GRID_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES='80;90a' -DATTENTION_GRID_FORBID_SPILLS=ON
	cmake --build $(BUILD)/cuda

lint: lint-python lint-cpp ## Run ruff, mypy, import-linter, the include check, clang-format and clang-tidy

lint-python: $(VENV)/.dev
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	$(VENV)/bin/lint-imports --no-cache

lint-cpp: $(VENV)/.build
	@$(need) $(test_packages) clang-format-14 clang-tidy-14
	$(python) scripts/check_includes.py
	@$(CLANG_FORMAT) --dry-run --Werror $(all_cpp_files)
	$(call configure,tidy) -DATTENTION_GRID_PYTHON=ON -DPython_EXECUTABLE=$(python) \
	    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(python) scripts/clang_tidy.py $(BUILD)/tidy --binary $(CLANG_TIDY) --jobs $(JOBS)

format: $(VENV)/.dev ## Format all sources in place
	@$(need) clang-format-14
	@$(CLANG_FORMAT) -i $(all_cpp_files)
	$(python) -m ruff check --select I --fix .
	$(python) -m ruff format .

docs: $(VENV)/.docs ## Build the manual into build/site; a broken link or docstring fails it
	$(python) -m mkdocs build --site-dir $(BUILD)/site

wheel: ## Build the portable CPU wheel for Python 3.12 and later into dist/; needs micromamba
	scripts/build_wheel.sh $(BUILD)/wheel $(DIST)

sdist: $(VENV)/.build
	$(python) -m pip install --quiet build
	rm -f $(DIST)/attentiongrid-*.tar.gz
	$(python) -m build --sdist --outdir $(DIST) .

dist: sdist ## Build an sdist, and from it a wheel for this machine, into dist/
	rm -f $(DIST)/attentiongrid-*-linux_*.whl
	$(python) -m pip wheel --quiet --no-deps --wheel-dir $(DIST) $(DIST)/attentiongrid-*.tar.gz

test-install: wheel sdist ## Install the wheel, the sdist and the git URL in new environments, and run each
	@$(need) git unzip
	scripts/test_install.sh $(python) $(DIST) '$(WAYS)' $(ARGS)

wheel-time: $(VENV)/.build ## Time a cold build of the CPU wheel, or with CUDA=ON of the CUDA one
	scripts/time_wheel.sh $(python) $(or $(CUDA),OFF)

clean: ## Remove the builds
	rm -rf $(addprefix $(BUILD)/,release clang sanitize threads aarch64 bochs cuda macos wheel tidy python)

# The build requirements stay in the environment, so that rebuilding the extension is incremental.
$(VENV)/.build: pyproject.toml
	@$(need) $(compiler_packages) python3-dev python3-venv
	test -x $(python) || $(PYTHON) -m venv $(VENV)
	$(python) -c 'import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' < $< > $@.txt
	$(python) -m pip install --quiet --requirement $@.txt
	@touch $@

$(VENV)/.bench $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: $(VENV)/.build $(library_files)
	$(python) -m pip install --quiet --no-build-isolation --config-settings build-dir=$(BUILD)/python \
	    --editable '.[$*]'
	@touch $@
