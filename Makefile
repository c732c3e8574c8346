PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: quickstart test test-slow test-floors test-vllm gpu-check lint bench wheel-check constraints

quickstart: .venv/installed
	$(BIN)/steadyrl train examples/quickstart.yaml $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

test-floors: .venv/installed-dev
	.ci/floors-check $(ARGS)

test-vllm: .venv/installed-dev
	test -e .venv-vllm/built || .ci/build-vllm
	STEADYRL_VLLM="$(CURDIR)/.venv-vllm/bin/vllm" $(BIN)/pytest tests/real_vllm $(ARGS)

# A GPU machine often has torch and no network. There, unless .venv exists, this uses PYTHON as it is.
gpu-check:
	@if [ ! -e .venv ] && $(PYTHON) -c 'import torch' 2> /dev/null; then python=$(PYTHON); \
	else $(MAKE) --silent .venv/installed-dev && python=$(BIN)/python; fi && \
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $$python -m benchmarks.gpu_check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.step_time $(ARGS)

wheel-check: .venv/installed-dev
	.ci/wheel-check

# After changing pyproject.toml's dependencies: pins whatever .venv now holds.
constraints: .venv/installed-dev
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "steadyrl needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
