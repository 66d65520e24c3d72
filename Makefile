PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test test-slow lint regression bench gpu-check

run: $(INSTALLED)
	$(BIN)/python -m harness +experiment=quickstart $(ARGS)

# The models in the tests are tiny, so processes use the cores better than threads do.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadfile
test test-slow: export OMP_NUM_THREADS = 1

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

regression: $(INSTALLED)
	rm -rf results/runs/regression
	$(BIN)/python -m harness +experiment=regression output_dir=results/runs/regression
	$(BIN)/python -m harness.gate results/runs/regression results/reference/regression $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m harness.bench $(ARGS)

# Installs nothing, because it must run without a network: it takes .venv where there is one.
gpu-check:
	PYTHONPATH=.:kernels:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m harness.bench.gpu_check $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
