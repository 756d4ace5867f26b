# Each target sets up all that it needs. VENV can name an environment that exists already.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# MONAI and probmetrics do not import under the latest torch, so each has a separate environment.
MONAI_VENV ?= $(VENV)-monai
PROBMETRICS_VENV ?= $(VENV)-probmetrics

.PHONY: demo test test-monai lint bench bench-probmetrics chromium

demo: $(VENV)/.installed
	$(BIN)/calibrant demo

test: $(VENV)/.installed-test chromium
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

test-monai: $(MONAI_VENV)/.installed-test-monai
	$(MONAI_VENV)/bin/python -m pytest -q tests/with_monai

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ONLY)

bench-probmetrics: $(PROBMETRICS_VENV)/.installed-bench-probmetrics
	$(PROBMETRICS_VENV)/bin/python -m benchmarks softmax.small quality.hippocampus quality.classifiers

# One test opens the report in a real browser.
chromium:
	@command -v chromium > /dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| echo "No chromium on PATH, so the browser test will be skipped."

$(BIN)/python $(MONAI_VENV)/bin/python $(PROBMETRICS_VENV)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test]"
	touch $@

$(VENV)/.installed-bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[test,bench]"
	touch $@

$(MONAI_VENV)/.installed-test-monai: pyproject.toml | $(MONAI_VENV)/bin/python
	$(MONAI_VENV)/bin/python -m pip install -q -e ".[test-monai]"
	touch $@

$(PROBMETRICS_VENV)/.installed-bench-probmetrics: pyproject.toml | $(PROBMETRICS_VENV)/bin/python
	$(PROBMETRICS_VENV)/bin/python -m pip install -q -e ".[bench-probmetrics]"
	touch $@
