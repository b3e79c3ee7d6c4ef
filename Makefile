# Each target creates the environment itself, in .venv, at the versions of constraints.txt.
# To use one that is already active, such as conda's, with its own versions, pass its folder:
# make book ENV=$CONDA_PREFIX
PYTHON ?= python3
ENV ?= .venv
BIN := $(ENV)/bin
READY := $(ENV)/.oodlib-installed
PINS := $(if $(filter .venv,$(ENV)),--constraint constraints.txt)
NEW_ENOUGH := import sys; sys.version_info >= (3, 11) or \
	sys.exit('Python 3.11 or newer is needed. Name one, as in: make book PYTHON=python3.12')
# A process on each core, with one thread each.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --quiet --numprocesses logical --maxprocesses 4 --dist loadfile \
	--no-loadscope-reorder

.PHONY: book test check fast-tests lint sync lab env lock

book: env
	@$(BIN)/oodlib book

test: env
	@$(MAKE) --no-print-directory --jobs 2 lint book
	$(PYTEST) -m "not paper"

check: env
	@$(MAKE) --no-print-directory --jobs 2 lint fast-tests

fast-tests: env
	$(PYTEST) -m "not slow and not book and not paper"

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/lint_pages.py
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

sync: env
	$(BIN)/jupytext --quiet --sync notebooks/*.ipynb

# From the project's folder, so that a lab's links to the book's pages open.
lab: env
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

env: $(READY)

# Compiling every file of every package would double the time. Python compiles what it imports,
# and must be allowed to keep it.
unexport PYTHONDONTWRITEBYTECODE
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || { $(PYTHON) -c "$(NEW_ENOUGH)" && $(PYTHON) -m venv $(ENV); }
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) --editable ".[lab,test]"
	touch $@

# Pin the newest versions that pyproject.toml allows. Use the oldest Python, as Debian 12's 3.11.2,
# since a pin from a newer one may not install there.
lock:
	rm -rf build/lock
	$(MAKE) env ENV=build/lock
	echo "# The versions that build the book. Written by 'make lock'." > constraints.txt
	build/lock/bin/python -m pip freeze --exclude-editable >> constraints.txt
	rm -rf build/lock
