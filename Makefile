PYTHON ?= python3
VENV ?= .venv
OUT ?= results
# More extras for the environment, such as cuda or tpu.
EXTRAS ?=
FLAGS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: reproduce quick benchmark test test-whole lint docs env

reproduce: env
	$(BIN)/uc-jax reproduce --out="$(OUT)" $(FLAGS)

quick: env
	$(BIN)/uc-jax reproduce --flagfile=configs/quick.flags --out="$(OUT)-quick" $(FLAGS)

benchmark: env
	$(BIN)/uc-jax benchmark --out="$(OUT)-benchmark" $(FLAGS)

test: env
	$(BIN)/python -m pytest -q -n 2 -m "not whole and not slow"

test-whole: env
	UC_JAX_TEST_OPTIMIZED=1 $(BIN)/python -m pytest -q -n 2 -m "whole or slow"

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every page is read afresh, so that no warning hides in a page that was built before.
docs: env
	$(BIN)/python -m sphinx -q -W --keep-going --fresh-env -b html docs docs/_build

env: $(INSTALLED)

comma := ,
$(INSTALLED): setup.cfg setup.py pyproject.toml $(wildcard uc_jax/*/kernel.c)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
