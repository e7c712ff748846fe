PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint gpu docs

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# make demo IMAGES=/path/to/class-folders uses your images in place of the digits.
demo: install
	$(BIN)/vitscale demo $${IMAGES:+--images "$$IMAGES"}

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# On a machine with a GPU: the GPU tests, the flagship recipes' speed, and the step beside timm's.
gpu: install
	$(BIN)/pytest -m gpu
	$(BIN)/vitscale bench l16_i21k
	$(BIN)/vitscale bench h14_i21k
	$(BIN)/python benchmarks/step.py

# The references of commands and recipe keys, and the recipes' JSON schema.
docs: install
	$(BIN)/python -m launch.reference .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
