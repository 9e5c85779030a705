PYTHON ?= python3
VENV ?= .venv
OUT ?= results
# More extras for the environment, such as cuda or tpu.
EXTRAS ?=
FLAGS ?=

BIN := $(VENV)/bin
comma := ,
# The file that marks the package as installed with the extras in its name.
with = $(VENV)/.installed-$(or $(subst $() ,$(comma),$(strip $(1) $(EXTRAS))),alone)

.PHONY: reproduce quick benchmark test test-whole lint docs env

reproduce: env
	$(BIN)/uc-jax reproduce --out="$(OUT)" $(FLAGS)

quick: env
	$(BIN)/uc-jax reproduce --flagfile=configs/quick.flags --out="$(OUT)-quick" $(FLAGS)

benchmark: env
	$(BIN)/uc-jax benchmark --out="$(OUT)-benchmark" $(FLAGS)

test: $(call with,test frameworks)
	$(BIN)/python -m pytest -q -n 2 -m "not whole and not slow"

test-whole: $(call with,test frameworks)
	UC_JAX_TEST_OPTIMIZED=1 $(BIN)/python -m pytest -q -n 2 -m "whole or slow"

lint: $(call with,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every page is read afresh, so that no warning hides in a page that was built before.
docs: $(call with,docs)
	$(BIN)/python -m sphinx -q -W --keep-going --fresh-env -b html docs docs/_build

env: $(call with,)

# Two installs into one environment must not overlap.
.NOTPARALLEL:
$(VENV)/.installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter-out alone,$*),[$*])"
	touch $@
