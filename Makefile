PYTHON ?= python3
BIN := .venv/bin

.PHONY: install lock demo check test lint docs gpu

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@

# Records the versions in .venv. Upgrade there, run `make lock`, and then `make test`.
lock:
	echo "# The tested versions, which make install uses. Written by make lock." > requirements.lock
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip \
		| sed 's/+.*//' >> requirements.lock

# make demo IMAGES=/path/to/class-folders uses your images in place of the digits.
demo: install
	$(BIN)/vitscale demo $${IMAGES:+--images "$$IMAGES"}

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# On a machine with a GPU, in ten minutes: the recipes' speed, the step beside timm's, the GPU tests.
gpu: install
	$(BIN)/python benchmarks/gpu.py

# The references of commands and recipe keys, and the recipes' JSON schema.
docs: install
	$(BIN)/python -m vitscale.cli.reference .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
