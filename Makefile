PYTHON ?= python3
# XGBoost 3.4, the oracle for behaviour and the peer for speed, needs Python 3.12 or later.
ORACLE_PYTHON ?= python3.12
BIN := .venv/bin
ORACLE_BIN := .venv-oracle/bin

.PHONY: demo test lint test-oracle bench

demo: .venv/.installed
	$(BIN)/gradwood train examples/penguins.csv --target species --out penguins.gw

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oracle: .venv-oracle/.installed
	$(ORACLE_BIN)/pytest -q -n 2 tests/metrics tests/trees tests/boost tests/xgb

bench: .venv-oracle/.installed
	$(ORACLE_BIN)/python benchmarks/trees.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-oracle/.installed: pyproject.toml
	test -d .venv-oracle || $(ORACLE_PYTHON) -m venv .venv-oracle
	$(ORACLE_BIN)/pip install -q -e '.[bench]'
	touch $@
