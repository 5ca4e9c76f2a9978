# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench bench-virtual bench-docs bench-jobs bench-fleet chaos

demo: $(VENV)/.base
	$(BIN)/python example_project/demo.py

# The tests on real sockets mostly wait, so more workers than cores pays off.
# ARGS=--slow adds the long crawls.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q scrapy_pushback
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# About an hour. For less, see ARGS=--help.
bench: $(VENV)/.base
	$(BIN)/python -m benchmarks $(ARGS)

# The part of `bench` that runs on a virtual clock, and so needs no server or quiet machine.
bench-virtual: $(VENV)/.base
	$(BIN)/python -m benchmarks --parts virtual generated $(ARGS)

# Puts the last results in the manual, the README and the chart.
bench-docs: $(VENV)/.base
	$(BIN)/python -m benchmarks --docs $(ARGS)

bench-jobs: $(VENV)/.test
	$(BIN)/python -m benchmarks.jobs $(ARGS)

bench-fleet: $(VENV)/.test
	$(BIN)/python -m benchmarks.fleet $(ARGS)

# Kills and interrupts jobs 1,000 times, in about 5 minutes. For less: ARGS="--signals 40".
chaos: $(VENV)/.test
	$(BIN)/python -m benchmarks.chaos $(ARGS)

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: setup.cfg $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
