# Most targets make their own virtual environment and install what they need.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
ARGS ?=

unexport PYTHONDONTWRITEBYTECODE # The tests start many interpreters.

.PHONY: demo test lint bench gpu reference verify soak

demo: $(VENV)/.has-examples
	$(VENV)/bin/python examples/atari_apex.py $(ARGS)

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/.has-bench
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

# With the Python at hand, which needs only the package's dependencies, torch and pytest.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

reference: $(VENV)/.has-test
	PYTHONPATH=tests $(VENV)/bin/python -m support.reference

# Needs spin and a C compiler.
verify:
	$(PYTHON) tests/reliability/verify.py

soak: $(VENV)/.has-test
	PYTHONPATH=tests $(VENV)/bin/python tests/reliability/soak.py $(ARGS)

.PRECIOUS: %/bin/python
%/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.has-%: setup.cfg constraints.txt | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# TorchRL's prioritized sampler is compiled against one torch release, hence a second environment.
$(BENCH_VENV)/.has-bench: setup.cfg | $(BENCH_VENV)/bin/python
	$(BENCH_VENV)/bin/python -m pip install --quiet torch==2.14.1 "torchrl==0.15.*" --editable ".[bench]"
	touch $@
