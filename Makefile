# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/python example_project/demo.py

# The tests mostly wait, so more workers than cores pays off.
test: $(VENV)/.test
	$(BIN)/pytest -n 4 $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.%: setup.cfg $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
