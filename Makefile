PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
# Tests and benchmarks compile llama.cpp, and need none of its code for images.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test browser bench gpu arm

setup: .venv/.setup

demo: .venv/.setup
	$(BIN)/tutelage demo $(ARGS)

test: .venv/.test node_modules/.package-lock.json browser
	npm run --silent check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The chat page is tested in Chromium: the one on PATH, else Debian's where we may install it, else Playwright's.
browser: .venv/.test
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && apt-get install -qqy chromium >/dev/null; } \
		|| $(BIN)/playwright install chromium

# make bench DATA=folder: docs/performance.md says what the folder holds.
bench: .venv/.bench
	$(BIN)/python benchmarks/run.py $(DATA) $(ARGS)

# The GPU's tests and benchmarks. It installs and downloads nothing, so PYTHON must have the `test` extra's packages.
gpu: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -n 8 tests/gpu
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu.py $(ARGS)

# The Arm kernels against the oracle, on an x86 Linux machine. It needs qemu-aarch64 and micromamba, and 7 GB in ARM.
# Older QEMUs show the host's /proc/cpuinfo. So LLVM is told the processor, and torch, which would crash, gets another file.
ARM ?= .venv/arm64
ARM_CPU ?= neoverse-n1
ARM_FEATURES ?= +neon,+dotprod
ARM_ROOT = $(ARM)/python/aarch64-conda-linux-gnu/sysroot
ARM_PYTHON = TUTELAGE_SELF_CHECK=off NUMBA_CPU_NAME=$(ARM_CPU) NUMBA_CPU_FEATURES=$(ARM_FEATURES) PYTHONPATH=src:$(ARM)/packages \
	qemu-aarch64 -cpu $(ARM_CPU) -L $(ARM_ROOT) $(ARM)/python/bin/python
arm: $(ARM)/.installed
	mkdir -p $(ARM_ROOT)/proc
	printf 'processor: %s\nFeatures: fp asimd\nCPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\nCPU part: 0xd08\nCPU revision: 0\n\n' \
		$$(seq 0 $$(($$(nproc --all) - 1))) > $(ARM_ROOT)/proc/cpuinfo
	$(ARM_PYTHON) -m pytest --noconftest tests/backends/test_decode_kernels.py -k 'not processors' $(ARGS)
	$(ARM_PYTHON) -m tutelage.workflows.device_check cpu decoding

$(ARM)/.installed: constraints.txt
	rm -rf $(ARM)/python $(ARM)/packages
	CONDA_OVERRIDE_GLIBC=2.39 micromamba create --quiet --yes --prefix $(abspath $(ARM))/python --platform linux-aarch64 \
		--channel conda-forge python=$$(cat .python-version) libstdcxx sysroot_linux-aarch64=2.39
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --target $(ARM)/packages --only-binary :all: --no-compile \
		$(foreach glibc,17 18 25 26 27 28 31 34,--platform manylinux_2_$(glibc)_aarch64) --platform manylinux2014_aarch64 \
		torch numba psutil pytest safetensors tokenizers llguidance
	touch $@

# Node only lints and type-checks the chat page. Running Tutelage does not need it.
node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund

.venv/.setup: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Tutelage needs Python 3.15 or later: make PYTHON=python3.15")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.setup
	$(INSTALL) --editable '.[$*]'
	touch $@
