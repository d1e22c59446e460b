# docs/internals/development.md describes the targets. Keep to GNU Make 3.81, which macOS ships.

VENV := .venv
PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(VENV)/bin/python -m pytest
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Many container images set this. The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# The first Python that is new enough, since `python3` is 3.9 on macOS. CuPy and Ray have no wheels for 3.15.
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python3.15; do \
	$$python $(NEW_ENOUGH) 2>/dev/null && echo $$python && exit; done; echo python3)

NATIVE := $(sort $(shell find backends -name '*.cpp' -o -name '*.h'))
CPP := $(NATIVE) $(wildcard tests/native/*.cpp)
CUDA := $(wildcard backends/llmsrv_cupy/kernels/*.cu* tests/cuda/emulator/*.cpp tests/cuda/emulator/*.h)
FORMATTED := $(CPP) $(CUDA)
# An editable install lists the files it saw, so adding or moving one calls for a new install.
LAYOUT := $(shell find llmsrv backends webui -type f ! -name '*.pyc' ! -name '.*' | sort | cksum | cut -d' ' -f1)
BUILT := $(VENV)/built-$(LAYOUT)
EDITABLE := $(PIP) -c constraints.txt --no-build-isolation --config-settings=build-dir=build/host --editable

ORACLE := build/oracle
ORACLE_PACKAGES := torch==2.13.0 transformers==5.27.1 pillow==13.0.0
LLMSRV_ORACLE_PYTHON ?= $(CURDIR)/$(ORACLE)/bin/python

AGENTS := build/agents
AGENT_PACKAGES := @openai/codex@0.177.3 opencode-linux-x64@1.19.5

.PHONY: run install wheel test test-slow test-oracle test-mlx test-cuda test-cluster test-agents test-native test-emulated
.PHONY: lint lint-python lint-cpp lint-js format clean

run: $(BUILT)
	@exec $(VENV)/bin/llmsrv $(ARGS)

install: $(BUILT)

wheel: $(BUILT)
	$(VENV)/bin/python -m pip wheel --quiet --disable-pip-version-check --no-deps --no-build-isolation \
		--config-settings=build-dir=build/host --wheel-dir dist .
	@ls dist/*.whl

test: $(BUILT) $(VENV)/extra-test
	$(PYTEST) --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: $(BUILT) $(VENV)/extra-test
	$(PYTEST) -m slow $(ARGS)

test-oracle: $(BUILT) $(VENV)/extra-test $(if $(filter file,$(origin LLMSRV_ORACLE_PYTHON)),$(ORACLE)/ready)
	LLMSRV_ORACLE_PYTHON="$(LLMSRV_ORACLE_PYTHON)" $(PYTEST) -m oracle $(ARGS)

test-mlx: $(BUILT) $(VENV)/extra-test $(VENV)/extra-mlx
	$(PYTEST) -m mlx $(ARGS)

test-cuda: $(BUILT) $(VENV)/extra-test
	bash tests/cuda/run.sh $(VENV)/bin/python $(ARGS)

test-cluster: $(BUILT) $(VENV)/extra-test $(VENV)/extra-cluster
	$(PYTEST) -m cluster $(ARGS)

test-agents: $(BUILT) $(VENV)/extra-test $(VENV)/extra-clients $(AGENTS)/ready
	$(PYTEST) -m agents tests/agents $(ARGS)

test-native: $(BUILT)
	$(VENV)/bin/cmake --build build/host --target kernel_test
	build/host/kernel_test

# On x86-64 Linux: NEON with its extensions and without, then an Arm and an x86 processor that are too old for any but the portable kernels.
test-emulated: $(BUILT)
	$(VENV)/bin/cmake -S . -B build/aarch64 -G Ninja -DCMAKE_BUILD_TYPE=Release --toolchain tests/native/aarch64.cmake
	$(VENV)/bin/cmake --build build/aarch64 --target kernel_test
	$(VENV)/bin/cmake --build build/host --target kernel_test
	qemu-aarch64 -cpu max build/aarch64/kernel_test armbf16
	qemu-aarch64 -cpu neoverse-n1 build/aarch64/kernel_test neon dispatch
	qemu-aarch64 -cpu cortex-a72 build/aarch64/kernel_test portable
	qemu-x86_64 -cpu Nehalem build/host/kernel_test portable

lint: lint-python lint-cpp lint-js

lint-python: $(BUILT) $(VENV)/extra-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

lint-cpp: $(BUILT) $(VENV)/extra-lint
	@$(VENV)/bin/clang-format --dry-run --Werror $(FORMATTED)
	@printf '%s\n' $(filter %.cpp,$(CPP)) | xargs -n 1 -P "$$(getconf _NPROCESSORS_ONLN)" \
		$(VENV)/bin/clang-tidy --quiet -p build/host

lint-js: node_modules/ready
	node_modules/.bin/eslint --max-warnings 0 .

format: $(VENV)/extra-lint
	$(VENV)/bin/ruff check --fix-only .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(FORMATTED)

clean:
	rm -rf $(VENV) build dist node_modules .hypothesis .*_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/created:
	@sh backends/llmsrv_cpu/native/check_compiler.sh
	@$(PYTHON) $(NEW_ENOUGH) 2>/dev/null || { echo "llmsrv needs Python 3.11 or newer, and $(PYTHON) is" \
		"$$($(PYTHON) --version 2>/dev/null || echo missing). Install one, or add PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
		|| { echo "$(PYTHON) lacks its venv module or its C headers." \
		"On Debian or Ubuntu: apt install python3-venv python3-dev"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

# The build tools stay in the venv, so that their paths are stable and a rebuild compiles only what changed.
$(VENV)/tools: $(VENV)/created constraints.txt
	$(PIP) -c constraints.txt pip cmake nanobind ninja scikit-build-core
	@touch $@

$(BUILT): $(VENV)/tools pyproject.toml CMakeLists.txt $(NATIVE)
	@test -d build/host || echo "Compiling the kernels. This takes about two minutes on two cores, once."
	$(EDITABLE) .
	@rm -f $(VENV)/built-* && touch $@

$(VENV)/extra-%: pyproject.toml constraints.txt | $(BUILT)
	$(EDITABLE) '.[$*]'
	@touch $@

# transformers needs an older tokenizers than llmsrv does, so it has a venv of its own.
$(ORACLE)/ready: Makefile | $(VENV)/created
	$(VENV)/bin/python -m venv $(ORACLE)
	$(ORACLE)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile $(ORACLE_PACKAGES)
	@touch $@

# Nothing of these packages runs outside the tests' network namespace.
$(AGENTS)/ready: Makefile
	npm install --prefix $(AGENTS) --ignore-scripts --save-exact --no-audit --no-fund --loglevel=error $(AGENT_PACKAGES)
	@touch $@

node_modules/ready: package.json
	npm install --no-package-lock --no-audit --no-fund --loglevel=error
	@touch $@
