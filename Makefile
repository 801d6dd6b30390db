PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
# Tests and benchmarks compile llama.cpp, and need none of its code for images.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test browser bench gpu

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
