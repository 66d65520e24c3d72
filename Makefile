PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# The oldest versions that pyproject.toml allows. An environment that is already at OLDEST is used.
OLDEST ?= .venv-oldest
OLDEST_PYTHON ?= python3.12
OLDEST_TORCH ?= 2.11.0
OLDEST_INSTALLED := $(OLDEST)/.installed-torch-$(OLDEST_TORCH)
TINY := tests/fixtures/conformance

.PHONY: run test test-slow test-slurm test-oldest lint regression bench gpu-check

run: $(INSTALLED)
	$(BIN)/python -m harness +experiment=quickstart $(ARGS)

# The models in the tests are tiny, so processes use the cores better than threads do.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadfile
test test-slow test-slurm test-oldest: export OMP_NUM_THREADS = 1

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "slow and not slurm" $(ARGS)

# Needs Slurm's programs (Debian's slurm-wlm), but no running cluster.
test-slurm: $(INSTALLED)
	$(BIN)/python -m pytest -q -rs -m slurm tests/experiment/test_slurm.py $(ARGS)

test-oldest: $(OLDEST_INSTALLED)
	rm -rf results/runs/oldest
	$(OLDEST)/bin/python -m harness -m runner=engine,transformers strategy=draft,ngram,medusa,eagle3 \
		model.path=$(TINY)/target model.drafters.draft=$(TINY)/target model.drafters.medusa=$(TINY)/medusa \
		model.drafters.eagle3=$(TINY)/eagle3 dataset=file dataset.path=$(TINY)/prompts.jsonl \
		max_new_tokens=16 output_dir=results/runs/oldest
	$(OLDEST)/bin/python $(PYTEST) -m "not slow and not pretrained" \
		tests/engine tests/kernels tests/strategies/test_conformance.py $(ARGS)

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
	PYTHONPATH="$(CURDIR):$(CURDIR)/kernels:$$PYTHONPATH" \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) -m harness.bench.gpu_check $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(OLDEST_INSTALLED): pyproject.toml
	test -x $(OLDEST)/bin/python || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable . pytest pytest-xdist hypothesis \
		torch==$(OLDEST_TORCH) transformers==5.17.0 triton==3.6.0
	rm -f $(OLDEST)/.installed-*
	touch $@
