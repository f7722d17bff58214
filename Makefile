TORCH ?= 2.13.0
PYTHON ?= python3
RELEASES := 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: demo test test-releases lint patches clean check-cuda
.PHONY: bench bench-peak bench-limits bench-steps bench-slicing bench-time bench-long-runs bench-moves
.PHONY: bench-startup bench-random-scripts bench-eager bench-hiding bench-deferring

demo: patches $(VENV)/.has-test
	$(BIN)/torch-knapsack demo

test: patches $(VENV)/.has-test $(VENV)/.has-models
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal $(ARGS)

test-releases: patches $(VENV)/.has-test
	$(BIN)/python tools/check_releases.py $(RELEASES)
	$(BIN)/python tools/check_patches.py
	$(MAKE) test ARGS=--all TORCH=$(firstword $(RELEASES))
	$(MAKE) test ARGS=--all TORCH=$(lastword $(RELEASES))

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/make_patches.py --check
	$(BIN)/python tools/typecheck.py

patches:
	PYTHONPATH=tools $(PYTHON) tools/make_patches.py

bench: patches $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.solvers $(ARGS)

bench-peak: patches $(VENV)/.has-bench $(VENV)/.has-models
	$(BIN)/python -m benchmarks.peak $(ARGS)

bench-time: patches $(VENV)/.has-bench $(VENV)/.has-models
	$(BIN)/python -m benchmarks.step_time $(ARGS)

bench-limits: patches $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.limits $(ARGS)

bench-steps: patches $(VENV)/.has-bench $(VENV)/.has-models
	$(BIN)/python -m benchmarks.steps $(ARGS)

bench-moves: patches $(VENV)/.has-bench $(VENV)/.has-models
	$(BIN)/python -m benchmarks.moves $(ARGS)

bench-startup: patches $(VENV)/.has-bench $(VENV)/.has-models
	$(BIN)/python -m benchmarks.startup $(ARGS)

bench-long-runs: patches $(VENV)/.has-test
	$(BIN)/python -m benchmarks.long_runs $(ARGS)

bench-random-scripts: patches $(VENV)/.has-test
	$(BIN)/python -m benchmarks.random_scripts $(ARGS)

bench-eager: patches $(VENV)/.has-test
	SIM_SCALE=32 $(BIN)/python -m benchmarks.eager $(ARGS)

bench-hiding: patches $(VENV)/.has-models
	$(BIN)/python -m benchmarks.hiding $(ARGS)

bench-deferring: patches $(VENV)/.has-test
	SIM_SCALE=32 $(BIN)/python -m benchmarks.deferring $(ARGS)

bench-slicing: patches $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.slicing $(ARGS)

# On the torch that is installed, with no venv and no network.
check-cuda: patches
	PYTHONPATH=tools $(PYTHON) -m benchmarks.check_cuda $(ARGS)

clean:
	rm -rf .venv-* build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==$(TORCH) --editable ".[$*]"
	touch $@
